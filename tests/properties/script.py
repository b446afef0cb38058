"""A program as a script that uses `scan`. What the tests run is what a failure prints."""

from __future__ import annotations

from tests.properties.program import Call, Choice, Let, Loop, Program

_DATA_IMPORTS = "from zlib import crc32\nimport numpy as np"
_HEADER = f"{_DATA_IMPORTS}\nimport scanengine as se\nimport scanengine.tensor as T\n"
_RNG = """
def rng(seed, name):
    return np.random.default_rng([seed, *name.encode()])
"""
_HELPERS = {
    "strided": '''
def strided(x):
    """`x`, in another layout at each call."""
    layouts = [x, np.asfortranarray(x), np.flip(np.flip(x).copy()), np.repeat(x, 2, -1)[..., ::2]]
    return layouts[crc32(x.tobytes()) % 4]
''',
    "spoiled": '''
def spoiled(x):
    """`x`, with a few elements that are not finite."""
    x, rng = np.array(x), np.random.default_rng(crc32(x.tobytes()))
    for _ in range(rng.integers(1, 3) if x.size else 0):
        x.flat[rng.integers(x.size)] = rng.choice([np.nan, np.inf, -np.inf])
    return x
''',
}
_FUNCTION = """\
    results, updates = model(*arguments)
    f = se.function(arguments, results, updates=updates, device=device, on_unused_input="ignore")"""
_JIT = "    f = se.jit(lambda *arguments: model(*arguments)[0], device=device)"
_CALL = """
    def call(values):
        for x in shared:
            if not np.array_equal(x.get_value(), values[x.name], equal_nan=True):
                x.set_value(values[x.name])
        for name, stream in streams.items():
            stream.seed(int(values[name]))
        found = f(*(values[x.name] for x in arguments))
        return [*(x.get_value() for x in updated), *found]

    return call
"""


def source(program: Program) -> str:
    """A call gives the updated inputs, the outputs, and for each order a cost and its gradients."""
    compiling = ["def compile_for(device):", _JIT if program.is_jitted else _FUNCTION, _CALL]
    return "\n".join([_HEADER, *_data(program), *_inputs(program), *_model(program), *compiling])


def runnable(program: Program, device: str, **settings) -> str:
    """The source, and lines that print the results of each call."""
    lines = [f"se.config.{name} = {value!r}" for name, value in settings.items()]
    lines += [f"f = compile_for({device!r})", "for values in calls:", "    print(f(values))", ""]
    return "\n".join([source(program), *lines])


def data(program: Program) -> list[dict]:
    """The inputs' values for each call."""
    exec("\n".join([_DATA_IMPORTS, *_data(program)]), namespace := {})
    return namespace["calls"]


def load(program: Program) -> dict:
    """The script's globals, among them ``calls``, the inputs' values for each call, and ``compile_for``."""
    namespace = {}
    exec(compile(source(program), "<generated program>", "exec"), namespace)
    return namespace


def _listed(items) -> str:
    return f"[{', '.join(items)}]"


def _function(name, parameters, lines) -> list[str]:
    return [f"def {name}({', '.join(parameters)}):", *(f"    {line}" for line in lines)]


def _data(program: Program) -> list[str]:
    """Each input of each call has its own generator, so that shrinking the rest does not change it."""
    lines = [f"{x.name} = " + x.data.replace("rng.", f"rng(seed, '{x.name}').") for x in program.inputs]
    keywords = [{"seed": seed} | sizes for seed, sizes in zip(program.seeds, program.calls, strict=False)]
    calls = [f"data({', '.join(f'{name}={n}' for name, n in each.items())})" for each in keywords]
    returned = f"return dict({', '.join(f'{x.name}={x.name}' for x in program.inputs)})"
    return [
        _RNG,
        *(text for name, text in _HELPERS.items() if any(f"{name}(" in line for line in lines)),
        *_function("data", keywords[0], [*lines, returned]),
        f"calls = {_listed(calls)}",
        "",
    ]


def _names(program, kind) -> list[str]:
    return [x.name for x in program.inputs if x.kind == kind]


def _inputs(program: Program) -> list[str]:
    forms = {
        "argument": "{0.name} = T.tensor('{0.name}', shape={0.declared}, dtype='{0.type.dtype}')",
        "shared": "{0.name} = se.shared(calls[0]['{0.name}'], '{0.name}', shape={0.declared})",
        "stream": "{0.name} = se.RandomStream()",
    }
    return [
        *(forms[x.kind].format(x) for x in program.inputs),
        f"arguments = {_listed(_names(program, 'argument'))}",
        f"shared, updated = {_listed(_names(program, 'shared'))}, {_listed(program.updated)}",
        f"streams = dict({', '.join(f'{name}={name}' for name in _names(program, 'stream'))})",
        "",
    ]


def _model(program: Program) -> list[str]:
    lines = ["updates = {}", *_statements(program.body), f"results = {_listed(program.outputs)}"]
    lines += [f"updates[{old}] = {new}" for old, new in program.updates.items()]
    if program.order:
        lines += [f"wrt = {_listed(program.floats)}", f"cost = {' + '.join(program.cost)}"]
        lines += ["grads = se.grad(cost, wrt, disconnected_inputs='ignore')", "results += [cost, *grads]"]
    if program.order > 1:
        lines += ["cost = sum((T.sqrt(1 + g * g).astype(cost.dtype).sum() for g in grads), cost)"]
        lines += ["results += [cost, *se.grad(cost, wrt, disconnected_inputs='ignore')]"]
    return [*_function("model", _names(program, "argument"), [*lines, "return results, updates"]), ""]


def _statements(body) -> list[str]:
    lines = []
    for statement in body:
        match statement:
            case Let(name, _, expression):
                lines.append(f"{name} = {expression}")
            case Choice(names, condition, if_true, if_false):
                several = _listed if len(names) > 1 else "".join
                sides = f"{several(if_true.results)}, {several(if_false.results)}"
                lines += _statements(if_true.body + if_false.body)
                lines.append(f"{several(names)} = se.ifelse({condition}, {sides})")
            case Call(name, function, arguments, block):
                inside = [*_statements(block.body), f"return {block.results[0]}"]
                lines += ["@se.jit", *_function(function, arguments, inside)]
                lines.append(f"{name} = {function}({', '.join(arguments.values())})")
            case Loop():
                lines += _recur(statement) if statement.folds else _scan(statement)
    return lines


def _options(**options) -> str:
    return ", ".join(f"{name}={value}" for name, value in options.items() if value)


def _recur(loop: Loop) -> list[str]:
    states = _listed(output.state.taps[-1] for output in loop.outputs)
    step = [f"{states}, {_listed(each.taps[0] for each in loop.sequences)} = state, x"]
    step += [*_statements(loop.body), f"return {_listed(output.value for output in loop.outputs)}, None"]
    options = _options(
        init=_listed(output.state.initial for output in loop.outputs),
        xs=_listed(each.source for each in loop.sequences),
        length=loop.n_steps,
        reverse=loop.backwards,
        checkpoint=loop.checkpoint,
    )
    results = _listed(output.name for output in loop.outputs)
    return [*_function(loop.name, ["state", "x"], step), f"{results}, _ = se.recur({loop.name}, {options})"]


def _scan(loop: Loop) -> list[str]:
    states = [output.state for output in loop.outputs]
    parameters = [name for each in (*loop.sequences, *filter(None, states)) for name in each.taps.values()]
    returned = [_listed(output.value for output in loop.outputs)]
    if loop.updates:
        returned.append(f"{{{', '.join(f'{old}: {new}' for old, new in loop.updates.items())}}}")
    if loop.until:
        returned.append(f"se.until({loop.until})")
    options = _options(
        sequences=_listed(_tapped("input", each.source, each.taps, 0) for each in loop.sequences),
        outputs_info=_listed(_tapped("initial", s.initial, s.taps, -1) if s else "None" for s in states),
        n_steps=loop.n_steps,
        go_backwards=loop.backwards,
        truncate_gradient=loop.truncate,
        checkpoint=loop.checkpoint,
        return_list=True,
    )
    return [
        *_function(loop.name, parameters, [*_statements(loop.body), f"return {', '.join(returned)}"]),
        f"{_listed(output.name for output in loop.outputs)}, more = se.scan({loop.name}, {options})",
        *(["updates.update(more)"] if loop.updates else []),
    ]


def _tapped(key: str, name: str, taps, default: int) -> str:
    return name if list(taps) == [default] else f"dict({key}={name}, taps={list(taps)})"
