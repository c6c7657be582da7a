"""Writes a scalar expression as the OpenCL C that `cl/scalars.cl` describes."""

from __future__ import annotations

import textwrap
from typing import Any, NamedTuple

import numpy as np

from trinn.graph.narrow import BFLOAT16
from trinn.graph.ops import Map, ScalarOp
from trinn.graph.types import FLOAT32, DType

_INTEGER_TYPES = {1: "char", 2: "short", 4: "int", 8: "long"}

_NO_FUSING = "#pragma OPENCL FP_CONTRACT OFF"
"""Or a compiler may fuse a product into a sum, and `a * a - a * a` would not be 0."""

_ON_ANY = {
    "max": "MAXIMUM({0}, {1})",
    "min": "MINIMUM({0}, {1})",
    "equal": "{0} == {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "where": "{0} ? {1} : {2}",
}
_ON_FLOATS = {
    **{name: name + "({0})" for name in ["sqrt", "exp", "log", "sin", "cos", "atan", "floor", "ceil"]},
    "erf": "ERF({0})",
    "tanh": "SATURATED(tanh, {0}, 9.02f, 19.1f)",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "rem": "fmod({0}, {1})",
    "mod": "FLOORED(fmod({0}, {1}), {1})",
    "pow": "pow({0}, {1})",
    "neg": "-{0}",
    "abs": "fabs({0})",
    "sigmoid": "SIGMOID({0})",
    "round": "rint({0})",
}
# Only unsigned arithmetic is certain to wrap round; the compiler narrows it again.
_ON_UNSIGNED = {
    "add": "(ulong){0} + (ulong){1}",
    "sub": "(ulong){0} - (ulong){1}",
    "mul": "(ulong){0} * (ulong){1}",
    "div": "{1} ? {0} / {1} : 0",
    "rem": "{1} ? {0} % {1} : 0",
    "mod": "{1} ? {0} % {1} : 0",
    "pow": "unsigned_pow({0}, {1})",
    "neg": "0 - (ulong){0}",
    "abs": "abs({0})",
    "not": "~{0}",
}
_ON_SIGNED = {
    **_ON_UNSIGNED,
    "div": "signed_div({0}, {1})",
    "rem": "signed_rem({0}, {1})",
    "mod": "FLOORED(signed_rem({0}, {1}), {1})",
    "pow": "signed_pow({0}, {1})",
}
_TEMPLATES = {
    "f": _ON_ANY | _ON_FLOATS,
    "u": _ON_ANY | _ON_UNSIGNED,
    "i": _ON_ANY | _ON_SIGNED,
    "b": _ON_ANY | {"not": "!{0}"},
}


class Expression(NamedTuple):
    """`operands` are the Map's inputs that `code` reads from memory, in the order of its parameters.

    If it `divides` integers by something that may be 0, the kernel must check for that.
    """

    code: str
    operands: tuple[int, ...]
    literals: tuple[np.generic, ...]
    divides: bool


def c_type(dtype: DType) -> str:
    """The type in which values of `dtype` are computed."""
    if dtype.kind == "f":
        return "double" if dtype.itemsize == 8 else "float"
    return "u" * (dtype.kind != "i") + _INTEGER_TYPES[dtype.itemsize]


def storage(dtype: DType) -> str:
    """The type in which they are stored."""
    return "ushort" if dtype == np.float16 else c_type(dtype)


def widening(dtype: DType) -> str:
    """What turns the one into the other."""
    return "widen_half" if dtype == np.float16 else "AS_STORED"


def translate(op: Map, *, anchored: bool = False, is_narrowed: bool = False) -> Expression:
    """With `anchored`, input 0 is the result of an anchor, and is in a register already.

    It is rounded as if it had been stored, unless the node `is_narrowed`, and the model asks for no rounding.
    """
    operands: dict[int, tuple[str, DType]] = {}
    literals: dict[str, ScalarOp] = {}
    names: list[str] = []
    lines: list[str] = []
    for step in op.steps:
        if step.primitive == "input" and anchored and step.constant == 0:
            name = "round_to_half(anchor)" if step.dtype == np.float16 and not is_narrowed else "anchor"
        elif step.primitive == "input":
            name, _ = operands.setdefault(int(step.constant), (f"operand{len(operands)}", step.dtype))
        elif step.primitive == "literal":
            name = f"literal{len(literals)}"
            literals[name] = step
        else:
            name = f"step{len(lines)}"
            value = _template(op, step).format(*(names[position] for position in step.arguments))
            if step.dtype == np.float16 and len(names) < len(op.steps) - 1:  # the store rounds the last
                value = f"round_to_half({value})"
            lines.append(f"const {c_type(step.dtype)} {name} = {value};")
        names.append(name)
    functions = {f"{c_type(op.steps[-1].dtype)} expression": [*lines, f"return {names[-1]};"]}
    if tests := [f"{names[position]} == 0" for position in risky_divisors(op)]:
        functions["bool divides_by_zero"] = [*lines, f"return {' || '.join(tests)};"]
    literal_types = [(name, step.dtype) for name, step in literals.items()]
    code = _definitions(list(operands.values()), literal_types, functions)
    return Expression(code, tuple(operands), tuple(map(_literal, literals.values())), bool(tests))


def risky_divisors(op: Map) -> list[int]:
    """The steps that integers are divided by, and that may be 0."""
    divisors = sorted({step.arguments[1] for step in op.steps if step.divides_integers})
    return [at for at in divisors if op.steps[at].primitive != "literal" or not op.steps[at].constant]


def _template(op: Map, step: ScalarOp) -> str:
    given = op.steps[step.arguments[-1]].dtype
    return _cast(given, step.dtype) if step.primitive == "cast" else _TEMPLATES[given.kind][step.primitive]


def _cast(given: DType, wanted: DType) -> str:
    """A bfloat16 is held as its bits, and is only ever cast from or to a float."""
    if given != wanted and BFLOAT16 in (given, wanted):
        return "widen_bfloat({0})" if given == BFLOAT16 else "bfloat_bits({0})"
    if wanted.kind == "b":
        return "{0} != 0"
    if given.kind == "f" and wanted.kind != "f":
        return "convert_ulong_sat({0})" if wanted == np.uint64 else "convert_long_sat({0})"
    return "{0}"


def _literal(step: ScalarOp) -> Any:
    with np.errstate(over="ignore"):
        value = step.dtype.type(step.constant)
    return np.float32(value) if step.dtype == np.float16 else value


def _definitions(
    operands: list[tuple[str, DType]], literals: list[tuple[str, DType]], functions: dict[str, list[str]]
) -> str:
    loads = (f" X({storage(dtype)}, {name}, {widening(dtype)})" for name, dtype in operands)
    named = [("anchor", FLOAT32), *operands, *literals]
    parameters = ", ".join(f"{c_type(dtype)} {name}" for name, dtype in named)
    bodies = {
        head: textwrap.indent("\n".join([_NO_FUSING, *lines]), "    ") for head, lines in functions.items()
    }
    return "\n".join(
        [
            "#define OPERANDS(X)" + "".join(loads),
            "#define LITERALS(X)" + "".join(f" X({c_type(dtype)}, {name})" for name, dtype in literals),
            *(f"HELPER {head}({parameters}) {{\n{body}\n}}" for head, body in bodies.items()),
        ]
    )
