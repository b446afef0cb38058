"""Operators that have no rule of their own, as PyTorch's decompositions into those that have."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch._decomp import decomposition_table

from scanengine.torch._ir import RESHAPE, AtenBuilder, AtenCall, aten, live_statements
from scanengine.torch._record.recorder import Recorder, tensors_in

_NAMES = """
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training native_batch_norm
    _weight_norm_interface mse_loss l1_loss smooth_l1_loss huber_loss nll_loss_forward
    binary_cross_entropy_with_logits glu mish addr linalg_cross trace diag_embed heaviside frac deg2rad
    rad2deg logaddexp2 isposinf isneginf count_nonzero aminmax var_mean std_mean pixel_shuffle
    pixel_unshuffle reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d block_diag
    _scaled_dot_product_flash_attention_for_cpu
"""
DECOMPOSED = frozenset(_NAMES.split())
"""A decomposition may differ from its operator in the gradient at a kink. These are tested not to."""


def decomposed(calls: Sequence[AtenCall]) -> list[AtenCall]:
    result: list[AtenCall] = []
    for call in calls:
        result += (call.op.name in DECOMPOSED and _decomposition(call)) or [call]
    return result


def _decomposition(call: AtenCall) -> list[AtenCall] | None:
    """Record it on zeros, if its shapes and numbers are the same at every step."""
    overload = getattr(getattr(aten, call.op.name), call.op.overload, None)
    has_fixed_numbers = all(isinstance(x, int | float) for x in call.numbers)
    if (
        overload not in decomposition_table
        or not has_fixed_numbers
        or any(None in x.shape for x in call.operands)
    ):
        return None
    recorder = Recorder(sys._getframe())
    builder = recorder.builder
    recorder.site = builder.site = call.site
    operands = [torch.zeros(x.shape, dtype=x.dtype, device=x.device) for x in call.operands]
    for tensor, value in zip(operands, call.operands, strict=True):
        recorder.create(tensor, value)
    with torch.enable_grad(), torch._C._DisableAutocast(), recorder:
        returned = replace(call.op, run=decomposition_table[overload]).call(call.arguments(operands))
    for result, tensor in zip(call.results, tensors_in(returned), strict=True):
        # What an operator returns only for its own backward pass, a decomposition may give in another shape.
        is_alike = tensor.numel() == math.prod(result.shape)
        value = builder.convert(recorder.read(tensor), result) if is_alike else builder.full(result, 0)
        builder.emit(RESHAPE, (builder.detach(value) if call.is_detached else value, result.shape), result)
    if recorder.refusal or any(x.numel() != 1 for x in recorder.constants.values()):
        return None
    constants = AtenBuilder(call.site)
    for value, tensor in recorder.constants.items():
        constants.define(value, constants.full(value, tensor.item()))
    calls = live_statements([*constants.statements, *builder.statements], call.results)
    return decomposed([replace(each, is_nested=call.is_nested) for each in calls])
