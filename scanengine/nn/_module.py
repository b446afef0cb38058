"""`Module`: a function of arrays that owns its parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

from numpy.typing import NDArray

import scanengine as se
from scanengine.nn._arguments import is_float
from scanengine.nn._eager import Eager, declared
from scanengine.nn._members import Holder, members, replace_members
from scanengine.nn._names import UnmatchedKeys
from scanengine.nn._state import declared_shape, read_state, write_state
from scanengine.nn._summary import record, recorded_results, table, title


class Module(Holder):
    """The base of layers and models. A subclass sets attributes, and defines `forward`.

    Its parameters are the floating-point shared variables among its attributes, also inside
    other modules, lists, tuples and dicts. They are named by their paths, as ``layers.0.weight``.

    Examples
    --------
    >>> class Scale(Module):
    ...     def __init__(self):
    ...         self.factor = se.shared(2.0)
    ...
    ...     def forward(self, x):
    ...         return self.factor * x
    >>> Scale()(T.vector("x")).ndim
    1
    >>> Scale()(np.arange(3, dtype="float32"))
    array([0., 2., 4.], dtype=float32)
    """

    training: bool = True
    _device: str | None = None
    """Where calls on arrays run; None for ``config.device``."""
    _frozen: bool = False
    """Whether this module's own variables are only state, and not parameters."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The results, from symbolic arguments."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Symbolic results if any argument is symbolic. Otherwise arrays, from code that is compiled once."""
        eager: Eager = vars(self).setdefault("_eager", Eager())
        result = eager.call(self.forward, (args, kwargs), device=self._any_device(), context=self.forward)
        record(self, result)
        return result

    def __repr__(self) -> str:
        return title(self)

    def __str__(self) -> str:
        return self.summary()

    def summary(self, *args: Any, **kwargs: Any) -> str:
        """A table of the layers, their variables' shapes and the counts of parameters, as `print` shows.

        Given arguments for `forward`, it also has each layer's output shapes. Nothing is run.

        >>> from scanengine.nn import Linear
        >>> print(Linear(3, 5).summary(np.ones((7, 3))))
        layer                   output or shape  parameters
        (all)     Linear(3, 5)  [7, 5]                   20
          weight  float32       [5, 3]                   15
          bias    float32       [5]                       5
        """
        if not args and not kwargs:
            return table(self, self.parameters(), None)
        args, kwargs = declared((args, kwargs))
        with recorded_results() as results:
            self(*args, **kwargs)
        return table(self, self.parameters(), results)

    def modules(self) -> list[Module]:
        """This module and all those inside it, once each."""
        return list({id(x): x for _, x, _ in members(self) if isinstance(x, Module)}.values())

    def named_parameters(self) -> list[tuple[str, se.SharedVariable]]:
        """Each parameter once, under the first of its names."""
        found: dict[se.SharedVariable, str] = {}
        for name, x, owner in members(self):
            if isinstance(x, se.SharedVariable) and is_float(x) and not owner._frozen:
                found.setdefault(x, name)
        return [(name, x) for x, name in found.items()]

    def parameters(self) -> list[se.SharedVariable]:
        return [x for _, x in self.named_parameters()]

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """A copy of each shared variable's value, by name."""
        return read_state(self._variables())

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> UnmatchedKeys:
        """Set every variable from arrays or PyTorch tensors, which are cast to the variable's precision.

        A tied weight needs only one of its names, and the ``module.`` and ``_orig_mod.`` that PyTorch's
        wrappers put in names are ignored. Without `strict`, it warns if no name matches.

        Raises
        ------
        ValueError
            Naming each tensor that has the wrong shape or kind and, if `strict`, each that is
            missing or unexpected. The module is then as it was.
        """
        return write_state(self, self._variables(), state_dict, strict=strict)

    def train(self, mode: bool = True) -> Self:
        """Switch dropout on, in every module inside too. `jit` follows; a graph keeps its mode."""
        if not isinstance(mode, bool):
            raise ValueError(f"the mode must be True or False, not {mode!r}")
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def half(self) -> Self:
        """Hold every float in float16. The variables are new ones, so build graphs afterwards."""
        return self._cast("float16")

    def bfloat16(self) -> Self:
        return self._cast("bfloat16")

    def float(self) -> Self:
        return self._cast("float32")

    def double(self) -> Self:
        return self._cast("float64")

    def _cast(self, dtype: str) -> Self:
        replacements = {
            x: se.shared(x.get_value().astype(dtype), x.name, shape=declared_shape(x))
            for x in self._every_variable()
            if is_float(x) and x.dtype != dtype
        }
        replace_members(self, replacements)
        return self

    def _any_device(self) -> str | None:
        return next((each._device for each in self.modules() if each._device), None)

    def _every_variable(self) -> list[se.SharedVariable]:
        return list(dict.fromkeys(x for _, x, _ in members(self) if isinstance(x, se.SharedVariable)))

    def _variables(self) -> dict[str, se.SharedVariable]:
        """By name. A tied weight has several."""
        named: dict[str, se.SharedVariable] = {}
        for name, x, _ in members(self):
            if isinstance(x, se.SharedVariable) and named.setdefault(name, x) is not x:
                raise ValueError(
                    f"two variables of {type(self).__name__} have the name {name!r}, so a saved state could "
                    "not tell them apart; rename a key or an attribute on the path to one of them"
                )
        return named
