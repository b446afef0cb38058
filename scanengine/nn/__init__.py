"""Layers, losses and optimisers, with PyTorch's names, arguments and layouts."""

from scanengine.nn import init, optim
from scanengine.nn._activations import GELU, LeakyReLU, ReLU, Sigmoid, SiLU, Tanh
from scanengine.nn._cells import GRUCell, LayerNormLSTMCell, LSTMCell, PeepholeLSTMCell, RNNCell
from scanengine.nn._convolution import Conv1d, Conv2d, Conv3d
from scanengine.nn._ctc import ctc_loss
from scanengine.nn._custom import Recurrent
from scanengine.nn._dropout import Dropout
from scanengine.nn._embedding import Embedding
from scanengine.nn._files import load, save
from scanengine.nn._fit import fit
from scanengine.nn._history import History
from scanengine.nn._layer_norm import LayerNorm, RMSNorm
from scanengine.nn._linear import Linear
from scanengine.nn._losses import cross_entropy, mse_loss
from scanengine.nn._module import Module
from scanengine.nn._pooling import AvgPool1d, AvgPool2d, AvgPool3d, MaxPool1d, MaxPool2d, MaxPool3d
from scanengine.nn._random import manual_seed
from scanengine.nn._recurrent import GRU, LSTM, RNN
from scanengine.nn._sequential import Flatten, Sequential

__all__ = [
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "Dropout",
    "Embedding",
    "Flatten",
    "GRUCell",
    "History",
    "LSTMCell",
    "LayerNorm",
    "LayerNormLSTMCell",
    "LeakyReLU",
    "Linear",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Module",
    "PeepholeLSTMCell",
    "RMSNorm",
    "RNNCell",
    "ReLU",
    "Recurrent",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Tanh",
    "cross_entropy",
    "ctc_loss",
    "fit",
    "init",
    "load",
    "manual_seed",
    "mse_loss",
    "optim",
    "save",
]
