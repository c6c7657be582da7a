"""Gives each activation that exporters spell in several ways the one spelling that backends look for."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from trinn.graph import builder
from trinn.graph.ir import Graph, Value, elementwise
from trinn.graph.passes.patterns import Capture, Pattern, Scalar, call
from trinn.graph.passes.rewriting import Match, Rule, rewrite

_x = Capture("x")


def standardize_activations(graph: Graph) -> Graph:
    return rewrite(graph, *_RULES)


def _product(gate: Pattern, factor: float) -> Pattern:
    return _x * factor * gate | _x * gate * factor | _x * (gate * factor)


def _clipped(inner: Pattern, high: float) -> Pattern:
    return call("min", call("max", inner, 0), high) | call("max", call("min", inner, high), 0)


def _silu(x: Value) -> Value:
    return x * elementwise("sigmoid", x)


def _spelling(pattern: Pattern, activation: Callable[[Value], Value]) -> Rule:
    def respell(match: Match, x: Value) -> Value | None:
        keeps_shape = x.type.dims is not None and x.type.dims == match.result.type.dims
        return activation(x) if x.dtype.kind == "f" and keeps_shape and match.is_private else None

    return Rule(pattern, respell)


_CUBE = _x * _x * _x | call("pow", _x, 3)
_CUBIC = (_x + _CUBE * 0.044715 | _x + _x * 0.044715 * _x * _x) * math.sqrt(2 / math.pi)
_GELU = _product(call("erf", _x * math.sqrt(0.5)) + 1, 0.5)
_TANH_GELU = _product(call("tanh", _CUBIC) + 1, 0.5)
_SILU = _x * call("sigmoid", _x) | _x / (call("exp", call("neg", _x)) + Scalar(1))
_HARD_SWISH = _product(_clipped(_x + 3, 6), 1 / 6) | _x * _clipped(_x * (1 / 6) + 0.5, 1)

_RULES = (
    _spelling(_GELU, builder.gelu),
    _spelling(_TANH_GELU, partial(builder.gelu, approximate=True)),
    _spelling(_SILU, _silu),
    _spelling(_HARD_SWISH, builder.hard_swish),
)
