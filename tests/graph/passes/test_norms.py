import pytest

from tests.graph.passes.support import TO_FIRST, TO_LAST, names, optimized, weights
from trinn.graph import builder as b
from trinn.graph import elementwise
from trinn.graph.ir import nodes


def mean(x, axis=-1):
    return b.reduce(x, "mean", [axis], keep_axes=True)


def variance(x, axis=-1):
    return mean(elementwise("pow", x, 2), axis) + 0.01


def rms_norm(x, axis=-1):
    return x / elementwise("sqrt", variance(x, axis))


def layer_norm(x, axis=-1):
    return rms_norm(x - mean(x, axis), axis)


def as_keras_writes_it(x):
    gain = 1 / elementwise("sqrt", variance(x - mean(x))) * weights(6)
    return x * gain + (weights(1, 6) - mean(x) * gain)


NORMS = {
    "multiplied out": (as_keras_writes_it, True),
    "layer norm": (layer_norm, True),
    "with a scale and a bias": (lambda x: weights(6) * layer_norm(x, 3) + weights(1, 6), True),
    "over channels first": (lambda x: b.transpose(layer_norm(b.transpose(x, TO_FIRST), 1), TO_LAST), True),
    "rms norm": (lambda x: rms_norm(x) * weights(6), False),
    "by a reciprocal": (lambda x: x * (1 / elementwise("sqrt", variance(x))), False),
    "by a power": (lambda x: elementwise("pow", variance(x), -0.5) * x, False),
}


@pytest.mark.parametrize(("function", "center"), NORMS.values(), ids=NORMS)
def test_norms_are_recognised(function, center):
    (node,) = nodes(optimized(function, ["n", 2, 5, 6]))
    assert (node.op.name, node.op.center, node.op.epsilon) == ("Normalize", center, pytest.approx(0.01))


LOOKALIKES = {
    "another axis": (lambda x: layer_norm(x, 0), [6, 6]),
    "a sum": (lambda x: x / elementwise("sqrt", b.reduce(x * x, "sum", [1], keep_axes=True) + 1), [6, 6]),
    "a dropped axis": (lambda x: x / elementwise("sqrt", b.reduce(x * x, "mean", [1]) + 1), [6, 6]),
    "the spread of another value": (lambda x: -x / elementwise("sqrt", variance(x)), [6, 6]),
    "a variance that is an output": (lambda x: (rms_norm(x), variance(x)), [6, 6]),
    "an unknown width": (layer_norm, [6, "n"]),
    "an unknown rank": (layer_norm, None),
}


@pytest.mark.parametrize(("function", "shape"), LOOKALIKES.values(), ids=LOOKALIKES)
def test_lookalikes_are_left(function, shape):
    assert "Normalize" not in names(optimized(function, shape))


def test_a_mean_over_another_axis_stays_outside():
    graph = optimized(lambda x: rms_norm(x - mean(x, 0)), [6, 6])
    assert names(graph) == ["Reduce(mean)", "Map(sub)", "Normalize"]
