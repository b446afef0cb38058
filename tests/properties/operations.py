"""Rules that write one of NumPy's operations. `expressions.py` says what a rule is."""

from __future__ import annotations

from tests.properties import buffers
from tests.properties.expressions import (
    MAX_RANK,
    any_axis,
    at,
    bounds,
    broadcastable,
    converted,
    indices,
    inserted,
    kind,
    leaf,
    replaced,
    summed,
    value,
    weight,
)
from tests.properties.program import ONE, Type, plus

UNARY = {
    "float": [
        *(
            f"T.{name}({{0}})"
            for name in ("tanh", "sigmoid", "sin", "cos", "relu", "softplus", "erf", "arctan")
        ),
        # Jumps lie away from 0 and 1, which saturating functions reach sooner on one device than another.
        *(f"T.{name}({{0}} + 0.3)" for name in ("floor", "sign", "rint", "ones_like")),
        *(
            "-{0}",
            "abs({0})",
            "0.5 * {0}",
            "1 - {0}",
            "{0} + 0",
            "{0} * 1",
            "{0} * 0",
            "{0} / 3",
            "{0} % 0.75",
        ),
        *("T.exp(-{0} * {0})", "T.log1p({0} * {0})", "T.sqrt(1 + {0} ** 2)", "T.log(1.5 + T.sin({0}))"),
        *("T.expm1(T.tanh({0}))", "T.clip({0}, -0.5, 0.75)", "T.tanh({0}) ** 3", "1 / (1 + abs({0}))"),
    ],
    "int": ["{0} + 1", "{0} * 3", "{0} // 2", "{0} % 5", "~{0}", "-{0}", "abs({0})", "{0} << 2", "{0} >> 1"],
    "bool": ["~{0}"],
}
BINARY = {
    "float": [
        *("{0} + {1}", "{0} + {1}", "{0} - {1}", "{0} * {1}", "{0} * {1}", "{0} / (1 + {1} * {1})"),
        *("T.maximum({0}, {1})", "T.minimum({0}, {1})", "T.logaddexp({0}, {1})"),
        *("T.arctan2({0}, 1 + {1} ** 2)", "(1.5 + T.sin({0})) ** T.tanh({1})"),
    ],
    "int": [
        *("{0} + {1}", "{0} - {1}", "{0} * {1}", "{0} // ({1} % 3 + 1)", "{0} % ({1} % 3 + 1)"),
        *("{0} & {1}", "{0} ^ {1}", "T.maximum({0}, {1})", "T.minimum({0}, {1})"),
    ],
    "bool": ["{0} & {1}", "{0} | {1}", "{0} ^ {1}", "T.equal({0}, {1})"],
}
ALONG_AN_AXIS = [
    "T.softmax({x}, {axis})",
    "T.log_softmax({x}, {axis})",
    "T.tanh(T.cumsum({x}, {axis}))",
    "({x} - {x}.mean({axis}, keepdims=True)) / T.sqrt({x}.var({axis}, keepdims=True) + 0.5)",
]


def unary(w, type):
    return w.pick(UNARY[kind(type)]).format(value(w, type))


def binary(w, type):
    shapes = [type.shape, broadcastable(w, type.shape)]
    if len(type.shape) > 1 and w.chance(15):
        shapes = [(*type.shape[:-1], ONE), type.shape[-1:]]
    operands = [value(w, type.of(*shape)) for shape in shapes]
    return w.pick(BINARY[kind(type)]).format(*operands[:: w.pick([1, -1])])


def promotion(w, type):
    if not type.is_float:
        return None
    other = w.pick(["bool", *(dtype for dtype in w.floats if dtype <= type.dtype)])
    return f"{value(w, type)} * {value(w, Type(other, broadcastable(w, type.shape)))}"


def conversion(w, type):
    old = w.pick([*w.floats, *w.integers, "bool"])
    return converted(value(w, Type(old, type.shape)), old, type.dtype)


def comparison(w, type):
    if type.dtype != "bool":
        return None
    dtype = w.pick([*w.floats, *w.integers])
    a, b = value(w, Type(dtype, type.shape)), value(w, Type(dtype, broadcastable(w, type.shape)))
    return f"{a} {w.pick(['<', '>=', '>', '<=', *(['==', '!='] if 'int' in dtype else [])])} {b}"


def selection(w, type):
    mask = value(w, Type("bool", broadcastable(w, type.shape)))
    return f"T.where({mask}, {value(w, type)}, {value(w, type.of(*broadcastable(w, type.shape)))})"


def filled(w, type):
    if type.shape and type.dtype != "bool" and w.chance(50):
        return f"{value(w, type)} + (T.arange({w.size(type.shape[-1])}) % 3).astype('{type.dtype}')"
    if w.chance(30):
        return f"T.{w.pick(['zeros', 'ones'])}({w.sizes(type.shape)}, '{type.dtype}')"
    return f"T.broadcast_to({value(w, type.of(*broadcastable(w, type.shape)))}, {w.sizes(type.shape)})"


def product(w, type):
    if type.dtype == "bool" or (not type.is_float and w.chance(70)):
        return None
    shape, inner = type.shape, w.dim(type.shape[:-1])
    if shape and w.chance(70):
        left = value(w, type.of(*shape[:-1], inner))
        if w.chance(35):
            return f"{left} @ {weight(w, type.of(shape[-1], inner), inner)}.T"
        batch = broadcastable(w, shape[:-2]) if w.chance(50) else ()
        return f"{left} @ {weight(w, type.of(*batch, inner, shape[-1]), inner)}"
    if not w.fits(*shape, inner) or len(shape) >= MAX_RANK:
        return None
    if len(shape) == 2 and w.chance(70):
        outer = f"{value(w, type.of(inner, shape[0]))}.T @ {value(w, type.of(inner, shape[1]))}"
        return f"T.tanh({outer})" if type.is_float and w.most(inner) > 9 else outer
    return f"{weight(w, type.of(*shape, inner), inner)} @ {value(w, type.of(inner))}"


def gates(w, type):
    """Parts of one wide value, as in a gated cell."""
    if not (type.is_float and type.shape and w.fits(*type.shape, (3,))):
        return None
    width, inner = type.shape[-1], w.dim(type.shape[:-1])
    wide = type.of(*type.shape[:-1], plus(width, width, width))
    terms = [
        f"{leaf(w, type.of(*type.shape[:-1], k))} @ {weight(w, type.of(k, wide.shape[-1]), k)}"
        for k in (inner, width)
    ]
    z, n = w.let(wide, f"{terms[0]} + {terms[1]} + {w.input(type.of(wide.shape[-1]))}"), w.size(width)
    i, f, g = f"{z}[..., :{n}]", f"{z}[..., {n}:2 * {n}]", f"{z}[..., 2 * {n}:]"
    return f"T.sigmoid({f}) * {leaf(w, type)} + T.sigmoid({i}) * T.tanh({g})"


def reduction(w, type):
    if len(type.shape) >= MAX_RANK:
        return None
    axis, dim = w.number(0, len(type.shape)), w.dim(type.shape)
    whole = inserted(type, axis, dim)
    if type.dtype == "int64" and w.least(dim) and w.chance(50):
        scores = value(w, Type(w.pick([*w.floats, *w.integers]), whole.shape))
        return f"{scores}.{w.pick(['argmax', 'argmin'])}({axis})"
    if len(whole.shape) < MAX_RANK and w.chance(25):
        other, extra = w.number(axis + 1, len(whole.shape)), w.dim(whole.shape)
        return summed(value(w, inserted(whole, other, extra)), type.dtype, (axis, other), w.most(dim, extra))
    x = value(w, whole)
    forms = [summed(x, type.dtype, axis, w.most(dim))] * 2
    if w.least(dim):
        forms += [f"{x}.max({axis})", f"{x}.min({axis})"]
    if type.is_float:
        forms.append(f"(1 + T.tanh({x}) / {w.most(dim) + 1}).prod({axis})")
    if type.is_float and w.least(dim):
        forms += [f"{x}.mean({axis})", f"T.logsumexp({x}, {axis})", f"T.tanh({x}).var({axis})"]
    return w.pick(forms)


def along_an_axis(w, type):
    if not type.shape or type.dtype == "bool" or not w.least(type.shape[axis := any_axis(w, type)]):
        return None
    form = w.pick(ALONG_AN_AXIS) if type.is_float else f"T.cumsum({{x}}, {{axis}}, '{type.dtype}')"
    return form.format(x=value(w, type), axis=axis)


def rearrangement(w, type):
    if not type.shape:
        return None
    order = w.permutation(len(type.shape))
    x = value(w, type.of(*(type.shape[order.index(axis)] for axis in range(len(order)))))
    return f"{x}.transpose({order})" if w.chance(60) else f"{x}.reshape({w.sizes(type.shape)})"


def fixed_slice(w, type):
    if not type.shape:
        return None
    dim = type.shape[axis := any_axis(w, type)]
    extra = w.pick([(1,), (2,), dim, ("D",)])
    if not w.fits(*replaced(type, axis, plus(dim, extra)).shape) or w.chance(15):
        return value(w, type) + at(axis, "::-1")
    x = value(w, replaced(type, axis, plus(dim, extra)))
    keys = [f":{w.size(dim)}", f"{w.size(extra)}:"]
    keys += ["::2", "1::2", "::-2"] if extra == dim else ["1:-1"] if extra == (2,) else []
    return x + at(axis, w.pick(keys))


def varying_slice(w, type):
    if len(type.shape) >= MAX_RANK:
        return None
    dim, key = w.dim(type.shape), bounds(w)
    if type.is_float and type.shape and w.chance(50):
        left, right = value(w, type.of(*type.shape[:-1], dim)), weight(w, type.of(dim, type.shape[-1]), dim)
        return f"{left}[..., {key}] @ {right}[{key}]"
    axis = w.number(0, len(type.shape))
    part = w.let(None, w.pick(UNARY[kind(type)]).format(value(w, inserted(type, axis, dim)) + at(axis, key)))
    return summed(part, type.dtype, axis, w.most(dim))


def joining(w, type):
    if not type.shape:
        return None
    dim = type.shape[axis := any_axis(w, type)]
    if dim in ((1,), (2,), (3,)):
        return f"T.stack([{', '.join(value(w, replaced(type, axis)) for _ in range(dim[0]))}], {axis})"
    if len(dim) > 1:
        parts = [value(w, replaced(type, axis, part)) for part in (dim[:1], dim[1:])]
    else:
        cut = w.pick([1, 2, -1])
        parts = [value(w, type) + at(axis, f"{cut}:"), value(w, type) + at(axis, f":{cut}")]
    return f"T.concatenate([{', '.join(parts)}], {axis})"


def gather(w, type):
    """Some of the result's axes, or none, come from one or two arrays of indices."""
    first = w.number(0, len(type.shape))
    last = w.number(first, len(type.shape))
    before, picked, after = type.shape[:first], type.shape[first:last], type.shape[last:]
    dims = [w.dim(before + after, at_least=1)]
    if w.chance(25):
        dims.append(w.dim((*before, *after, *dims), at_least=1))
    if len(before + after) + len(dims) > MAX_RANK:
        return None
    key = ", ".join(indices(w, picked, dim) for dim in dims)
    return value(w, type.of(*before, *dims, *after)) + at(first, key)


def lookup(w, type):
    """Rows of a table, as in an embedding."""
    if not type.shape:
        return None
    rows = w.dim(type.shape[-1:], at_least=1)
    table = type.of(rows, type.shape[-1])
    tables = [name for name, each in w.scopes[0].values.items() if each == table]
    name = w.pick(tables) if tables and w.chance(60) else w.input(table)
    return w.let(type, f"{name}[{indices(w, type.shape[:-1], rows)}]", "lookup")


def own_view(w, type):
    """An array meets a view of itself."""
    if not type.shape:
        return None
    axis, shape = any_axis(w, type), type.shape
    views = ["{0}" + at(axis, "::-1")] * 2 + (["{0}" + at(axis, "-1:")] if w.least(shape[axis]) else [])
    views += ["{0}.mT"] * 3 if len(shape) > 1 and shape[-1] == shape[-2] else []
    views += [f"{{0}}.T.reshape({w.sizes(shape)})"] if len(shape) > 1 and w.chance(30) else []
    form = w.pick(BINARY[kind(type)]).format(*["{0}", w.pick(views)][:: w.pick([1, -1])])
    if type.is_float and len(shape) > 1 and w.fits(*shape[:-1], shape[-2]) and w.chance(40):
        form = f"T.tanh({{0}} @ {{0}}.mT / {w.most(shape[-1]) + 1}) @ {{0}} / {w.most(shape[-2]) + 1}"
    elif w.chance(25):
        shifted = w.pick(BINARY[kind(type)]).format("{0}" + at(axis, "1:"), "{0}" + at(axis, ":-1"))
        return w.let(type, shifted.format(value(w, replaced(type, axis, plus(shape[axis], ONE)))), "own view")
    return w.let(type, form.format(value(w, type)), "own view")


def draw(w, type):
    if type.dtype == "bool" or type.dtype == "float16":
        return None
    method = (
        w.pick(["uniform(", "normal("])
        if type.is_float
        else w.pick(["binomial(1, 0.5, ", "binomial(3, 0.25, "])
    )
    drawn = f"{w.stream()}.{method}size={w.sizes(type.shape)}, dtype='{type.dtype}')"
    return f"{w.let(type, drawn, 'random stream')} {w.pick('+*')} {value(w, type)}"


def masked(w, type):
    """Infinity and NaN, as programs use them on purpose."""
    if not (w.spoils and type.is_float):
        return None
    x = value(w, type)
    forms = [f"T.where(T.isfinite({x}), {x}, 0.5)", f"T.tanh(T.log({x}))", f"T.tanh(1 / T.relu({x}))"]
    if type.shape and w.least(type.shape[-1]):
        forms.append(f"T.softmax(T.where({x} > -0.6, {x}, -np.inf), -1)")
    return w.let(type, w.pick(forms), "NaN or infinity")


def written(w, type):
    """Part of a value is set or added to."""
    return buffers.write(w, type, [value(w, type)]) if buffers.suits(type) else None
