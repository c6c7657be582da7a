"""Seeded random attributes of the operators that are composed of many core ops, against ONNX Runtime."""

import math
import random

import numpy as np
import pytest

from tests.graph.onnx.models import floats, noise, run, run_peer, single
from tests.graph.onnx.test_sweeps import integers

DRAWS = 30


def draw_recurrent(rng):
    operator, gates, functions = rng.choice([("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3)])
    direction, steps, units = rng.choice(["forward", "reverse", "bidirectional"]), rng.choice([1, 4, 11]), 3
    ways = 1 + (direction == "bidirectional")
    attributes = {"direction": direction, "hidden_size": units, "outputs": 2 + (operator == "LSTM")}
    if rng.random() < 0.4:
        attributes["clip"] = 0.7
    if rng.random() < 0.4:
        names = rng.choices(["Tanh", "Sigmoid", "Softsign", "HardSigmoid", "ScaledTanh"], k=functions * ways)
        alphas = [rng.uniform(0.2, 1) for name in names if name in ("HardSigmoid", "ScaledTanh")]
        attributes["activations"] = names
        if alphas:
            attributes |= {"activation_alpha": alphas, "activation_beta": [alpha / 2 for alpha in alphas]}
    optional = [
        noise(ways, 2 * gates * units),
        np.int32([steps, rng.randint(1, steps)]),
        noise(ways, 2, units),
    ]
    if operator == "LSTM":
        optional += [noise(ways, 2, units) * 2, noise(ways, 3 * units)]
        attributes["input_forget"] = int(rng.random() < 0.2)
    if operator == "GRU":
        attributes["linear_before_reset"] = rng.randint(0, 1)
    weights = [noise(ways, gates * units, 5), noise(ways, gates * units, units)]
    return operator, noise(steps, 2, 5), weights + [rng.choice([None, x]) for x in optional], attributes


def draw_grid_sample(rng):
    rank = rng.choice([2, 2, 3])
    attributes = {
        "mode": rng.choice(["linear", "nearest", "cubic"][: 5 - rank]),
        "padding_mode": rng.choice(["zeros", "border", "reflection"]),
        "align_corners": rng.randint(0, 1),
        "opset": 20,
    }
    grid = noise(2, *integers(rng, rank, 1, 4), rank) * 1.5
    return "GridSample", noise(2, 3, *integers(rng, rank, 2, 5)), [grid], attributes


def regions(rng, count):
    corners = [(rng.uniform(-4, 12), rng.uniform(-4, 12)) for _ in range(count)]
    return np.float32([(x, y, x + rng.uniform(0.2, 12), y + rng.uniform(0.2, 12)) for x, y in corners])


def draw_roi_align(rng):
    attributes = {
        "mode": rng.choice(["avg", "max"]),
        "output_height": rng.randint(1, 3),
        "output_width": rng.randint(1, 3),
        "sampling_ratio": rng.randint(0, 2),
        "spatial_scale": rng.choice([1.0, 0.5]),
        "opset": rng.choice([10, 16]),
    }
    return "RoiAlign", noise(2, 3, 9, 11), [regions(rng, 4), integers(rng, 4, 0, 1)], attributes


def draw_max_roi_pool(rng):
    table = np.float32(np.column_stack([integers(rng, 4, 0, 1), regions(rng, 4)]))
    attributes = {"pooled_shape": integers(rng, 2, 1, 3), "spatial_scale": rng.choice([1.0, 0.5])}
    return "MaxRoiPool", noise(2, 3, 9, 11), [table], attributes


def draw_suppression(rng):
    count = rng.randint(1, 30)
    boxes = np.stack([regions(rng, count), regions(rng, count)])
    limits = [[rng.choice([0, 2, 2**63 - 1])], floats(rng.random()), rng.choice([None, floats(0), floats(9)])]
    return (
        "NonMaxSuppression",
        np.abs(boxes),
        [noise(2, 3, count), *limits],
        {"center_point_box": rng.randint(0, 1)},
    )


def draw_pool(rng):
    rank = rng.randint(1, 3)
    kernel = integers(rng, rank, 2, 3)
    attributes = {"kernel_shape": kernel, "strides": integers(rng, rank, 1, 2)}
    if rng.random() < 0.3:
        attributes["auto_pad"] = rng.choice(["SAME_UPPER", "SAME_LOWER"])
    else:
        attributes |= {"pads": integers(rng, 2 * rank, 0, 1), "dilations": integers(rng, rank, 1, 2)}
        attributes["ceil_mode"] = rng.randint(0, 1)
    x = noise(2, 2, *integers(rng, rank, 5, 7)).round()
    if rng.random() < 0.3:
        return "LpPool", x, [], attributes | {"p": rng.randint(1, 3)}
    return "MaxPool", x, [], attributes | {"storage_order": rng.randint(0, 1), "outputs": 2}


def draw_col2im(rng):
    rank = rng.randint(2, 3)
    sizes, block, pads = integers(rng, rank, 3, 5), integers(rng, rank, 1, 2), integers(rng, 2 * rank, 0, 1)
    strides, dilations = integers(rng, rank, 1, 2), integers(rng, rank, 1, 2)
    dilations = dilations if rank == 2 else [1] * rank  # beyond two axes, it gets dilations wrong
    reach = np.add(sizes, pads[:rank]) + pads[rank:] - np.subtract(block, 1) * dilations - 1
    x = noise(2, 2 * math.prod(block), math.prod(reach // strides + 1))
    return "Col2Im", x, [sizes, block], {"pads": pads, "strides": strides, "dilations": dilations}


def draw_deformable_conv(rng):
    kernel, stride, pad, groups = (
        integers(rng, 2, 1, 3),
        rng.randint(1, 2),
        rng.randint(0, 1),
        rng.randint(1, 2),
    )
    outputs = [(5 + 2 * pad - size) // stride + 1 for size in kernel]
    attributes = {
        "strides": [stride] * 2,
        "pads": [pad] * 4,
        "group": groups,
        "offset_group": rng.randint(1, 2),
    }
    taps = attributes["offset_group"] * math.prod(kernel)
    inputs = [noise(6, 4 // groups, *kernel), noise(2, 2 * taps, *outputs) * 2, noise(6)]
    return (
        "DeformConv",
        noise(2, 4, 5, 5),
        [*inputs, rng.choice([None, noise(2, taps, *outputs)])],
        attributes,
    )


def draw_unique(rng):
    x = noise(*integers(rng, rng.randint(1, 3), 1, 5)).round().clip(0, 1)
    attributes = {"sorted": rng.randint(0, 1), "axis": rng.choice([None, 0, -1]), "outputs": 4}
    return "Unique", x, [], attributes


def draw_search(rng):
    x = noise(*integers(rng, rng.randint(1, 3), 3, 5)).round()
    axis, flag = rng.randrange(-x.ndim, x.ndim), rng.randint(0, 1)
    return rng.choice(
        [
            ("TopK", x, [[rng.randint(0, 3)]], {"axis": axis, "largest": flag, "outputs": 2}),
            ("NonZero", x * flag, [], {}),
            ("Compress", x, [noise(3) > flag], {"axis": rng.choice([None, axis])}),
            ("CumSum", x, [axis], {"exclusive": flag, "reverse": rng.randint(0, 1)}),
        ]
    )


def draw_scatter(rng):
    x, reduction = noise(3, 4, 2), rng.choice(["add", "mul", "max", "min"])
    if rng.random() < 0.5:
        indices = np.reshape(integers(rng, 12, -2, 1), (2, 3, 2))
        return (
            "ScatterElements",
            x,
            [indices, noise(2, 3, 2)],
            {"reduction": reduction, "axis": rng.randint(-3, 2)},
        )
    depth = rng.randint(1, 3)
    indices = np.reshape(integers(rng, 5 * depth, -2, 1), (5, depth))
    return "ScatterND", x, [indices, noise(5, *x.shape[depth:])], {"reduction": reduction}


def draw_determinant(rng):
    side = rng.choice([1, 2, 3, 5, 10])
    return "Det", (noise(*integers(rng, rng.randint(0, 2), 1, 3), side, side)).round() / 2, [], {}


def draw_resize(rng):
    attributes = {"mode": rng.choice(["nearest", "linear"]), "axes": [2, 3]}
    sizes, roi = integers(rng, 2, 1, 12), None
    if rng.random() < 0.5:
        attributes["keep_aspect_ratio_policy"] = rng.choice(["not_larger", "not_smaller"])
        attributes["coordinate_transformation_mode"] = "align_corners"
        attributes["mode"], sizes = "linear", integers(rng, 2, 3, 12)
    else:
        attributes |= {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
        roi = floats(*(rng.uniform(-0.2, 1.2) for _ in range(4)))
        sizes = [13 if size in (5, 7) else size for size in sizes]  # it ignores the region if a size stays
    return "Resize", noise(1, 2, 5, 7), [roi, None, sizes], attributes


def draw_attention(rng):
    heads, past, queries = rng.choice([1, 2, 4]), rng.choice([0, 3]), rng.randint(1, 3)
    scores = noise(*rng.choice([(), (2, 1), (2, 4)]), queries, past + 5)
    cache = [noise(2, heads, past, 4), noise(2, heads, past, 3)] if past else []
    inputs = [noise(2, heads, 5, 4), noise(2, heads, 5, 3), rng.choice([None, scores, scores > -1]), *cache]
    attributes = {"softcap": rng.choice([0.0, 1.5]), "outputs": 3 if past else 1}
    return "Attention", noise(2, 4, queries, 4), inputs, attributes | {"opset": rng.choice([23, 24])}


@pytest.mark.parametrize(
    "draw", [function for name, function in globals().items() if name.startswith("draw_")]
)
def test_against_onnx_runtime(draw):
    for seed in range(DRAWS):
        operator, x, constants, attributes = draw(random.Random(seed))
        model = single(operator, x, *constants, dynamic=bool(seed % 2), **attributes)
        for actual, expected in zip(run(model, {"x": x}), run_peer(model, {"x": x}), strict=True):
            np.testing.assert_allclose(
                actual, expected, 1e-4, 1e-5, err_msg=f"{seed} {attributes}", strict=True
            )


def as_parts(spectrum):
    return np.stack([spectrum.real, spectrum.imag], -1) if np.iscomplexobj(spectrum) else spectrum[..., None]


@pytest.mark.parametrize("length", [None, 5, 12, 521, 1200, 1 << 15])
@pytest.mark.parametrize(
    ("transform", "parts", "inverse", "onesided"),
    [
        (np.fft.fft, 1, 0, 0),
        (np.fft.fft, 2, 0, 0),
        (np.fft.ifft, 2, 1, 0),
        (np.fft.rfft, 1, 0, 1),
        (np.fft.irfft, 2, 1, 1),
    ],
)
def test_fourier_transforms(transform, parts, inverse, onesided, length):
    x = noise(2, 700 if length and length > 12 else 9, 3, parts)
    signal = np.float64(x[..., 0]) if parts == 1 else x[..., 0] + 1j * np.float64(x[..., 1])
    (actual,) = run(single("DFT", x, length, 1, opset=20, inverse=inverse, onesided=onesided), {"x": x})
    expected = as_parts(transform(signal, length, axis=1))
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("equation", ["iij->ij", "iji", "iii->i", "...ii->..."])
def test_einsum_takes_diagonals(equation):
    x = noise(3, 3, 3)
    (actual,) = run(single("Einsum", x, equation=equation, dynamic=True), {"x": x})
    np.testing.assert_allclose(actual, np.einsum(equation, x), atol=1e-6)


def test_integers_are_rounded_after_a_resize():
    x = np.uint8([0, 255, 0, 3])
    (actual,) = run(single("Resize", x, None, floats(2), mode="linear"), {"x": x})
    np.testing.assert_array_equal(actual, np.uint8([0, 64, 191, 191, 64, 1, 2, 3]), strict=True)
