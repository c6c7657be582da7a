"""Seeded random attributes, against ONNX Runtime. Each draw stays where it follows the specification."""

import random

import numpy as np
import pytest

from tests.graph.onnx.models import floats, noise, run, run_peer, single

DRAWS = 150


def integers(rng, count, low, high):
    return [rng.randint(low, high) for _ in range(count)]


def draw_conv(rng):
    rank, groups = rng.randint(1, 3), rng.randint(1, 3)
    depth, outputs = rng.randint(1, 3), groups * rng.randint(1, 2)
    attributes = {"group": groups, "strides": integers(rng, rank, 1, 3)}
    attributes["auto_pad"] = rng.choice(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
    if attributes["auto_pad"] == "NOTSET":
        attributes["pads"] = integers(rng, 2 * rank, 0, 3)
    if not attributes["auto_pad"].startswith("SAME"):
        attributes["dilations"] = integers(rng, rank, 1, 2)
    x, weights = (
        noise(2, groups * depth, *integers(rng, rank, 5, 8)),
        noise(outputs, depth, *integers(rng, rank, 1, 3)),
    )
    return "Conv", x, [weights, rng.choice([None, noise(outputs)])], attributes


def draw_conv_transpose(rng):
    rank, groups = rng.randint(1, 3), rng.randint(1, 3)
    channels, outputs = groups * rng.randint(1, 2), rng.randint(1, 3)
    strides, sizes = integers(rng, rank, 1, 3), integers(rng, rank, 4, 6)
    attributes = {"group": groups, "strides": strides, "dilations": integers(rng, rank, 1, 2)}
    attributes["auto_pad"] = rng.choice(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
    if rng.random() < 0.5:
        attributes["output_padding"] = [rng.randrange(stride) for stride in strides]
    window = [rng.randint(stride, 4) for stride in strides]
    if attributes["auto_pad"] != "VALID" and rng.random() < 0.3:
        window = integers(rng, rank, 1, 4)
        attributes["output_shape"] = [
            size * step - rng.randrange(step) for size, step in zip(sizes, strides, strict=True)
        ]
    elif not attributes["auto_pad"].startswith("SAME"):
        window = integers(rng, rank, 1, 3)
        if attributes["auto_pad"] == "NOTSET":
            attributes["pads"] = integers(rng, 2 * rank, 0, 1)
    constants = [noise(channels, outputs, *window), rng.choice([None, noise(outputs * groups)])]
    return "ConvTranspose", noise(2, channels, *sizes), constants, attributes


def draw_pool(rng):
    operator, rank = rng.choice(["MaxPool", "AveragePool", "AveragePool", "LpPool"]), rng.randint(1, 3)
    kernel = integers(rng, rank, 1, 3)
    attributes = {"kernel_shape": kernel, "strides": [rng.randint(1, taps) for taps in kernel]}
    attributes["auto_pad"] = rng.choice(["NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
    if attributes["auto_pad"] == "NOTSET":
        attributes["pads"] = [rng.randrange(taps) for taps in kernel * 2]
        attributes["strides"], attributes["dilations"] = integers(rng, rank, 1, 3), integers(rng, rank, 1, 2)
        attributes["ceil_mode"] = 0 if operator == "LpPool" else rng.randint(0, 1)
    if operator == "AveragePool":
        attributes["count_include_pad"] = rng.randint(0, 1)
    return operator, noise(2, 2, *integers(rng, rank, 5, 9)), [], attributes


def draw_resize(rng):
    mode = rng.choice(["nearest", "nearest", "linear", "cubic"])
    coordinates = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    if mode != "nearest":  # the peer's rounding errors would decide which neighbour is the nearer
        coordinates.append("half_pixel_symmetric")
    attributes = {"mode": mode, "coordinate_transformation_mode": rng.choice(coordinates)}
    if mode == "nearest":
        attributes["nearest_mode"] = rng.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
    if mode == "cubic":
        attributes |= {"cubic_coeff_a": rng.choice([-0.5, -0.75]), "exclude_outside": rng.randint(0, 1)}
    if mode != "nearest":
        attributes["antialias"] = rng.randint(0, 1)
    x = noise(1, 2, *integers(rng, 2, 4, 9))
    if rng.random() < 0.5:
        return "Resize", x, [None, None, [1, 2, *integers(rng, 2, 1, 16)]], attributes
    scales = rng.choices([0.3, 0.5, 0.6, 0.75, 1, 1.3, 1.5, 2, 2.5, 3], k=2)
    return "Resize", x, [None, floats(1, 1, *scales)], attributes


def draw_early_resize(rng):
    operator, opset, scales = rng.choice([("Upsample", 9, []), ("Resize", 10, [0.3, 0.5, 0.6, 0.75])])
    scales = floats(1, 1, *rng.choices([*scales, 1, 1.3, 1.5, 2, 3], k=2))
    attributes = {"mode": rng.choice(["nearest", "linear"]), "opset": opset}
    return operator, noise(1, 2, *integers(rng, 2, 4, 9)), [scales], attributes


def draw_slice(rng):
    axes = [axis - rng.choice([0, 3]) for axis in rng.sample(range(3), rng.randint(1, 3))]
    starts, ends = (rng.choices([*range(-7, 8), -(2**63), 2**62], k=len(axes)) for _ in range(2))
    steps = rng.choices([1, 1, 2, 3, -1, -2, -9], k=len(axes))
    return "Slice", noise(*integers(rng, 3, 1, 6)), [starts, ends, axes, steps], {}


def draw_pad(rng):
    mode = rng.choice(["constant", "edge", "reflect", "wrap"])
    axes = rng.choice([None, [1], [-1, 0], [2, 0, 1]])
    pads = integers(rng, 2 * len(axes or range(3)), -1, 2)
    return "Pad", noise(*integers(rng, 3, 5, 6)), [pads, np.float32(7), axes], {"mode": mode}


def draw_reduce(rng):
    kind = rng.choice(["Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "LogSum", "LogSumExp", "SumSquare"])
    x = np.abs(noise(*integers(rng, 3, 1, 4))) if kind == "LogSum" else noise(*integers(rng, 3, 1, 4))
    axes = [axis - rng.choice([0, 3]) for axis in rng.sample(range(3), rng.randint(0, 3))]
    attributes = {"keepdims": rng.randint(0, 1)}
    if rng.random() < 0.5:
        return f"Reduce{kind}", x, [], attributes | {"opset": 11, "axes": axes or None}
    attributes["noop_with_empty_axes"] = rng.randint(0, 1)
    return f"Reduce{kind}", x, [np.array(axes, np.int64)], attributes


def draw_lstm(rng):
    direction = rng.choice(["forward", "reverse", "bidirectional"])
    count, (steps, batch, depth, units) = 1 + (direction == "bidirectional"), integers(rng, 4, 1, 4)
    weights = [noise(count, 4 * units, depth), noise(count, 4 * units, units) / 2]
    optional = [noise(count, 8 * units), None, noise(count, batch, units), -noise(count, batch, units)]
    constants = weights + [rng.choice([None, each]) for each in optional]
    attributes = {"direction": direction, "hidden_size": units, "outputs": 3}
    return "LSTM", noise(steps, batch, depth), constants, attributes


@pytest.mark.parametrize(
    "draw",
    [
        draw_conv,
        draw_conv_transpose,
        draw_pool,
        draw_resize,
        draw_early_resize,
        draw_slice,
        draw_pad,
        draw_reduce,
        draw_lstm,
    ],
)
def test_agrees_with_onnx_runtime(draw):
    for seed in range(DRAWS):
        operator, x, constants, attributes = draw(random.Random(seed))
        # With both of these, the padding depends on the input's sizes, which must then be declared.
        dynamic = seed % 2 == 1 and not {"output_shape", "output_padding"} <= attributes.keys()
        model = single(operator, x, *constants, dynamic=dynamic, **attributes)
        for actual, expected in zip(run(model, {"x": x}), run_peer(model, {"x": x}), strict=True):
            what = f"seed {seed}: {operator} of {x.shape} with {attributes}"
            np.testing.assert_allclose(actual, expected, 1e-4, 1e-5, err_msg=what, strict=True)
