"""The float operators of com.microsoft, against ONNX Runtime.

Where that has no kernel for the CPU, it runs the same thing written another way.
"""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import trinn
from tests import decoders
from tests.graph.onnx.microsoft.float_cases import CASES, Case, Stored, drawn, ints, stored
from tests.graph.onnx.models import load, run, run_peer, single
from trinn import Error, ModelError, UnsupportedError
from trinn.backends.reference import evaluate
from trinn.graph import ops
from trinn.graph.ir import nodes
from trinn.graph.passes import optimize

SAMPLE = [
    *("attention-keys-2-1", "multi_head-cached-ends", "grouped-token-rotary", "grouped-chunk-sink-and-bias"),
    *("rotary-part-each-1", "norm-embed-mask", "norm-SkipSimplifiedLayerNormalization-2-(3, 8)"),
    *("activation-FastGelu-bias", "product-conv-sum", "product-matmul-(1, 0, 1)"),
    *(
        "expert-packed-4-32",
        "hybrid-conv-5-0-1",
        "hybrid-linear-11-(2, 2, 4)",
        "hybrid-norm-silu",
        "hybrid-rotary-part",
    ),
]


def assert_agrees(case, results, right, tolerance=2e-5):
    for place, (result, wanted) in enumerate(zip(results, right, strict=True)):
        if place in case.unspecified:
            wanted[case.unspecified[place]] = result[case.unspecified[place]]
        np.testing.assert_allclose(result, wanted, rtol=tolerance, atol=tolerance, strict=True)


def peer(case):
    return run_peer(case.model(), case.feeds)


def assert_gives(case, *right):
    for dynamic in (False, True):
        assert_agrees(case, run(case.model(dynamic=dynamic), case.feeds), right)


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_onnx_runtime(name):
    assert_gives(CASES[name], *peer(CASES[name]))


@pytest.mark.parametrize("name", SAMPLE)
def test_float16_is_near_float32_of_the_same_numbers(name):
    case = CASES[name].cast(np.float32, np.float16)
    right = [
        x.astype(np.float16) if x.dtype.kind == "f" else x for x in peer(case.cast(np.float16, np.float32))
    ]
    assert_agrees(case, run(case.model(), case.feeds), right, 4e-3)


@pytest.mark.parametrize("name", SAMPLE)
def test_it_runs_on_the_cpu_kernels(cpu_runtime, name):
    case = CASES[name]
    with cpu_runtime.load(case.model(dynamic=True)) as model:
        assert_agrees(case, model.run(case.feeds).values(), peer(case))
        assert {actor.backend for actor in model.explain().actors} == {"cpu"}


@pytest.mark.parametrize("name", ["attention-keys-2-1", "grouped-token-rotary", "norm-embed-mask"])
def test_the_inputs_need_declare_no_shape(cpu_runtime, name):
    case = CASES[name]
    source = case.model()
    for info in source.graph.input:
        info.type.tensor_type.ClearField("shape")
    with cpu_runtime.load(source) as model:
        assert_agrees(case, model.run(case.feeds).values(), peer(case))


def test_packed_inputs_of_multi_head_attention():
    packed = drawn(2, 3, 2, 3, 4)
    case = Case(
        "MultiHeadAttention", [packed[:, :, :, part].reshape(2, 3, 8) for part in range(3)], {"num_heads": 2}
    )
    assert_gives(replace(case, inputs=[packed]), *peer(case))
    assert_gives(replace(case, inputs=[case.inputs[0], packed[:, :, :, 1:]]), *peer(case))


def test_attention_with_a_square_mask_and_a_cache_of_fixed_size():
    case = CASES["attention-table-2-0"]
    square = np.pad(case.inputs[3][:, None], [(0, 0), (0, 0), (2, 1), (0, 1)])
    y, present = peer(case)
    assert_gives(case.with_inputs(x3=square), y, present)
    buffer = np.pad(case.inputs[4], [(0, 0)] * 3 + [(0, 3), (0, 0)], constant_values=np.nan)
    assert_gives(
        case.with_inputs(x4=buffer, x6=ints(2)).with_attributes(past_present_share_buffer=1), y, present
    )


@pytest.mark.parametrize("width", [2, 4])
def test_attention_turns_its_queries_and_keys_as_gpt_neox_does(width):
    case = CASES["attention-none-2-1"]
    x, weights, bias, _, past = case.inputs
    q, k, v = np.split(x @ weights.array + bias.array, 3, 2)
    angles = np.float32(np.arange(5)[:, None] / 10000 ** (np.arange(0, width, 2) / width))
    sizes = {"num_heads": 2, "rotary_embedding_dim": width}
    q, k = (
        peer(Case("RotaryEmbedding", [each, np.array([2]), np.cos(angles), np.sin(angles)], sizes))[0]
        for each in (q, k)
    )
    y, *present = peer(
        Case("MultiHeadAttention", [q, k, v, None, None, None, *past], case.attributes, (1, 1, 1))
    )
    assert_gives(case.with_attributes(do_rotary=1, **sizes), y, np.stack(present))


def test_grouped_attention_normalises_each_head():
    case, weights = CASES["grouped-chunk-rotary"], drawn(2, 16)
    q, k = (x.reshape(1, 3, -1, 16) for x in case.inputs[:2])
    q, k = (
        (x / np.sqrt((x * x).mean(3, keepdims=True) + epsilon) * weight).reshape(1, 3, -1)
        for x, weight, epsilon in zip((q, k), weights, (0.5, 0.25), strict=True)
    )
    fused = case.with_inputs(x14=weights[0], x15=weights[1]).with_attributes(
        qk_norm_epsilon=0.5, k_norm_epsilon=0.25
    )
    assert_gives(fused, *peer(case.with_inputs(x0=q, x1=k)))


@pytest.mark.parametrize(("last", "total"), [([5, -1], 6), ([5, 6], 6), ([5, 7], 8)])
def test_lengths_that_do_not_fit_the_cache_fail_the_request(cpu_runtime, last, total):
    case = CASES["grouped-token-plain"]
    with (
        cpu_runtime.load(case.model(dynamic=True)) as model,
        pytest.raises(Error, match="GroupQueryAttention"),
    ):
        model.run(case.feeds | {"x5": ints(last), "x6": ints(total)})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x5": ints([5, 7]), "x6": ints(8)}, "7 earlier positions are out of range for a cache of"),
        ({"x6": ints(-1)}, "length cannot be negative, got -1"),
    ],
)
def test_a_length_that_does_not_fit_is_named(cpu_runtime, changes, message):
    case = CASES["grouped-token-plain"]
    with cpu_runtime.load(case.model(dynamic=True)) as model, pytest.raises(Error, match=message):
        model.run(case.feeds | changes)


async def test_a_decoders_steps_can_be_batched():
    def step(seed, length):
        random = np.random.default_rng(seed)
        pasts = {info.name: random.standard_normal((1, 2, 6, 16), np.float32) for info in alone.inputs[2:]}
        mask = (np.arange(7) < length).astype(np.int64)[None]
        return {"input_ids": np.array([[seed]]), "attention_mask": mask, **pasts}

    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        alone = await runtime.load(decoders.grouped())
        batched = await runtime.load(decoders.grouped(), batch=trinn.Batch(max_size=3, max_wait=1e6))
        steps = [step(1, 7), step(2, 1), step(3, 4)]
        for feeds, outputs in zip(steps, await batched.run_all(steps), strict=True):
            for name, expected in (await alone.run(feeds)).items():
                np.testing.assert_allclose(outputs[name], expected, atol=1e-5)
        assert batched.statistics().mean_batch_size == 3


def test_a_decoders_layers_share_one_mask():
    """Each would take the square of the prompt's length, and all might be alive at once."""
    graph = optimize(load(decoders.grouped()), evaluate)
    masks = [node.inputs[3] for node in nodes(graph) if isinstance(node.op, ops.Attention)]
    assert masks == masks[:1] * decoders.LAYERS


def test_the_other_layouts_of_gated_experts():
    case = CASES["expert-gated"]
    (gates, linears), (gate_bias, linear_bias) = (
        (x.array[:, ::2], x.array[:, 1::2]) for x in case.inputs[2:4]
    )
    halves = case.with_inputs(
        x2=Stored(np.hstack([gates, linears])), x3=Stored(np.hstack([gate_bias, linear_bias]))
    )
    assert_gives(halves.with_attributes(swiglu_fusion=2), *peer(case))
    apart = case.with_inputs(
        x2=Stored(gates), x3=Stored(gate_bias), x6=Stored(linears), x7=Stored(linear_bias)
    )
    assert_gives(apart.with_attributes(swiglu_fusion=0), *peer(case))
    assert_gives(apart.with_attributes(activation_type="silu"), *peer(case))


@pytest.mark.parametrize("bits", [2, 8])
def test_packed_experts_are_the_floats_that_they_stand_for(bits):
    def layer(outputs, depth):
        codes = np.random.default_rng(depth).integers(0, 2**bits, (4, outputs, depth))
        scales = drawn(4, outputs, depth // 32) / 2 ** (bits + 1)
        data = (codes.reshape(4, outputs, -1, 8 // bits) << np.arange(0, 8, bits)).sum(3).astype(np.uint8)
        floats = np.float32(codes - 2 ** (bits - 1)) * scales.repeat(32, 2)
        return [Stored(data), Stored(scales), None], [Stored(floats), None]

    (first, plain_first), (last, plain_last) = layer(64, 96), layer(96, 64)
    inputs, settings = [drawn(6, 96), drawn(6, 4)], {"k": 2, "activation_type": "silu"}
    packed = Case("QMoE", inputs + first + last, settings | {"expert_weight_bits": bits, "block_size": 32})
    assert_gives(packed, *peer(Case("MoE", inputs + plain_first + plain_last, settings)))


@pytest.mark.parametrize("channels_last", [0, 1])
def test_group_norms(channels_last):
    def laid_out(image):
        return image.transpose(0, 2, 3, 1) if channels_last else image

    x, skip, (scale, shift, bias) = drawn(2, 4, 3, 5), drawn(2, 4), drawn(3, 4)
    total = x + (skip + bias)[:, :, None, None]
    (y,) = run_peer(single("GroupNormalization", total, scale, shift, num_groups=2, opset=21), {"x": total})
    attributes = {"groups": 2, "channels_last": channels_last}
    assert_gives(
        Case("GroupNorm", [laid_out(total), scale, shift], attributes | {"activation": 0}), laid_out(y)
    )
    skipping = Case(
        "SkipGroupNorm", [laid_out(x), scale, shift, skip, bias], attributes | {"activation": 1}, (1, 1)
    )
    assert_gives(skipping, laid_out(y / (1 + np.exp(-y))), laid_out(total))


def test_the_statistics_of_skip_norms():
    x, skip, ones = drawn(2, 3, 8), drawn(2, 3, 8), np.ones(8, np.float32)
    for operator, mean in [
        ("SkipLayerNormalization", (x + skip).mean(2, keepdims=True)),
        ("SkipSimplifiedLayerNormalization", np.zeros((2, 3, 1), np.float32)),
    ]:
        inverse = ((x + skip - mean) ** 2).mean(2, keepdims=True) ** -0.5
        assert_gives(Case(operator, [x, skip, ones], outputs=(0, 1, 1)), mean, inverse)


def test_what_is_fused_only_for_gpus():
    x, weights, bias = drawn(2, 3, 8), drawn(8, 8), drawn(8)
    (gates,) = peer(Case("BiasGelu", [x, bias]))
    assert_gives(Case("BiasSplitGelu", [x, bias]), (x + bias)[..., :4] * gates[..., 4:])
    assert_gives(Case("BiasAdd", [x, bias, gates]), x + bias + gates)
    assert_gives(Case("GemmFastGelu", [x, weights, bias]), *peer(Case("FastGelu", [x @ weights, bias])))
    conv = CASES["product-conv-Relu"]
    image, filters, bias = conv.inputs
    window = {name: given for name, given in conv.attributes.items() if name != "activation"}
    (y,) = run_peer(single("Conv", image, filters.array, bias.array, **window), {"x": image})
    image, filters, y = (each.transpose(0, 2, 3, 1) for each in (image, filters.array, y))
    assert_gives(Case("NhwcConv", [image, Stored(filters), bias], window), y)


@pytest.mark.parametrize(
    ("is_bidirectional", "buckets"),
    [(1, [3, 3, 3, 3, 2, 2, 2, 2, 1, 0, 5, 6]), (0, [6, 6, 5, 5, 4, 4, 3, 2, 1, 0, 0, 0])],
)
def test_relative_positions_fall_into_buckets(is_bidirectional, buckets):
    by_head = np.arange(16, dtype=np.float32).reshape(2, 8)
    attributes = {"max_distance": 15, "is_bidirectional": is_bidirectional}
    case = Case(
        "RelativePositionBias", [Stored(by_head.reshape(8, 2)), *[Stored(np.array(12))] * 2], attributes
    )
    (bias,) = run(case.model(), {})
    assert bias.shape == (1, 2, 12, 12)
    assert bias[0, :, 9].tolist() == by_head[:, buckets].tolist()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("attention-present", {"num_heads": 3}, "cannot be split into 3 heads"),
        ("attention-present", {"num_heads": 0}, "cannot be split into 0 heads"),
        ("attention-present", {"num_heads": 2.0}, "must be of type INT"),
        ("attention-present", {"num_heads": None}, '"num_heads" is missing'),
        ("attention-present", {"unidirectional": 2}, "must be 0 or 1"),
        ("attention-present", {"qkv_hidden_sizes": [8, 8]}, "must have 3 elements"),
        ("attention-present", {"qkv_hidden_sizes": [8, 8, 6]}, "do not add up"),
        ("attention-present", {"x3": drawn(2, 3)}, '"mask" cannot be float32'),
        ("attention-present", {"x3": ints([[1, 1]] * 2)}, "does not fit scores"),
        ("attention-present", {"x1": None}, '"weights" is missing'),
        ("multi_head-bias", {"x7": None}, "both past keys and past values"),
        ("grouped-chunk-plain", {"kv_num_heads": 3}, "must be a multiple"),
        ("grouped-chunk-plain", {"do_rotary": 1}, "needs the tables"),
        ("grouped-chunk-plain", {"x5": None}, "needs seqlens_k"),
        ("grouped-chunk-plain", {"local_window_size": 0}, "local_window_size must be"),
        ("grouped-chunk-plain", {"sliding_window_cache": 1}, "needs a local_window_size"),
        ("grouped-PER_TENSOR-8", {"kv_cache_bit_width": 3}, "must be one of 4, 8"),
        ("grouped-chunk-rotary", {"x7": stored(32, 9), "x8": stored(32, 9)}, "a head has only 16"),
        ("rotary-part-each-0", {"rotary_embedding_dim": 6}, "the tables turn 8"),
        ("norm-embed", {"x4": None}, "is missing"),
        ("norm-SkipLayerNormalization-small", {"x2": stored(1)}, r"must be \[8\]"),
        ("activation-BiasGelu", {"x1": stored(1)}, r"must be \[8\]"),
        ("product-conv-Relu", {"activation": "Clip"}, "needs 2 activation_params"),
        ("product-gemm-Relu", {"activation": "Loop"}, "activation must be one of"),
        ("expert-relu", {"k": 0}, "k must be positive"),
    ],
)
def test_a_malformed_node_is_a_model_error(name, changes, message):
    inputs = {key: x for key, x in changes.items() if key.startswith("x")}
    attributes = {key: x for key, x in changes.items() if key not in inputs}
    with pytest.raises(ModelError, match=message):
        load(CASES[name].with_inputs(**inputs).with_attributes(**attributes).model())


def test_a_file_laid_out_for_one_processor_is_refused_with_the_remedy():
    header = '<ir_version: 8, opset_import: ["": 17, "com.microsoft.nchwc": 1]>'
    text = "g (float[1, 8, 2, 2] x) => (float[] y) { y = com.microsoft.nchwc.ReorderInput(x) }"
    with pytest.raises(UnsupportedError, match=r"nchwc\.ReorderInput.*ORT_ENABLE_EXTENDED"):
        load(onnx.parser.parse_model(f"{header} {text}"))
