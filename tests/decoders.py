"""Tiny decoders with random weights, in the forms that exporters write."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONTROLS = ["<|im_start|>", "<|im_end|>"]
START, END, VOCABULARY = 256, 257, 258
CONTEXT, LAYERS, WIDTH = 512, 2, 32
TEMPLATE = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: number for number, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    return tokenizer


def write_folder(folder, model, *, file="model.onnx", **generation):
    Path(folder, file).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, Path(folder, file))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": CONTEXT}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END, **generation}))
    return folder


class Net:
    """`net.Add(x, 1.0)` adds a node. Weights depend only on the order in which they are asked for."""

    opset = 18

    def __init__(self, prefix="", dtype=np.float32):
        self.nodes, self.constants, self.inputs, self.outputs = [], [], {}, {}
        self.prefix, self.dtype, self.random = prefix, np.dtype(dtype), np.random.default_rng(0)

    def __getattr__(self, operator):
        def add(*inputs, outputs=1, **attributes):
            names = [f"{self.prefix}{operator}{len(self.nodes)}.{at}" for at in range(outputs)]
            self.nodes.append(helper.make_node(operator, list(map(self.name, inputs)), names, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def name(self, operand):
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand)
        array = array.astype(self.dtype) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, f"{self.prefix}c{len(self.constants)}"))
        return self.constants[-1].name

    def input(self, name, shape, dtype=None):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        self.inputs[name] = helper.make_tensor_value_info(name, kind, shape)
        return name

    def output(self, name, value):
        self.nodes.append(helper.make_node("Identity", [value], [self.prefix + name]))
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        self.outputs[name] = helper.make_tensor_value_info(self.prefix + name, kind, None)

    def dense(self, x, rows, columns):
        return self.MatMul(x, self.random.standard_normal((rows, columns)) * 1.5 / rows**0.5)

    def embedded(self, ids):
        return self.Gather(self.random.standard_normal((VOCABULARY, WIDTH)), ids)

    def norm(self, x):
        return self.LayerNormalization(x, np.ones(WIDTH))

    def size(self, x, axis):
        return self.Gather(self.Shape(x), axis)

    def graph(self, *, is_branch=False):
        inputs = [] if is_branch else list(self.inputs.values())
        return helper.make_graph(self.nodes, "tiny", inputs, list(self.outputs.values()), self.constants)

    def model(self):
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(self.graph(), opset_imports=opsets, ir_version=9)


def _finish(net, x):
    net.output("logits", net.dense(net.norm(x), WIDTH, VOCABULARY))
    return net


def grouped(
    *, heads=4, kv_heads=2, depth=16, pairs=8, packed=True, sinks=False, turn=0, dtype=np.float32, **options
):
    """As ONNX Runtime GenAI's builder writes a decoder. With no `pairs`, positions are learnt."""
    net = Net(dtype=dtype)
    ids, mask = (net.input(name, ["batch", name], np.int64) for name in ("input_ids", "attention_mask"))
    last = net.Cast(net.Sub(net.ReduceSum(mask, [1], keepdims=0), 1), to=TensorProto.INT32)
    total, x = net.Cast(net.size(mask, 1), to=TensorProto.INT32), net.embedded(ids)
    angles = np.arange(CONTEXT)[:, None] * 0.5 ** np.arange(pairs)
    tables = [net.name(np.cos(angles)), net.name(np.sin(angles))] if pairs else ["", ""]
    if turn:  # LongRoPE
        branches = {"then_branch": Net("long/"), "else_branch": Net("short/")}
        for branch, factor in zip(branches.values(), (0.3, 1), strict=True):
            branch.output("cos", branch.name(np.cos(angles * factor)))
            branch.output("sin", branch.name(np.sin(angles * factor)))
        graphs = {name: branch.graph(is_branch=True) for name, branch in branches.items()}
        tables = net.If(net.Greater(net.size(mask, 1), turn), outputs=2, **graphs)
    if not pairs:
        positions = net.input("position_ids", ["batch", "length"], np.int64)
        x = net.Add(x, net.Gather(net.random.standard_normal((CONTEXT, WIDTH)), positions))
    for layer in range(LAYERS):
        widths, normed = [heads * depth, kv_heads * depth, kv_heads * depth], net.norm(x)
        parts = [net.dense(normed, WIDTH, width) for width in ([sum(widths)] if packed else widths)]
        names = [f"{layer}.key", f"{layer}.value"]
        pasts = [net.input(f"past_key_values.{name}", ["batch", kv_heads, "past", depth]) for name in names]
        extra = ["", "", net.random.standard_normal(heads)] if sinks else []
        attended, *presents = net.GroupQueryAttention(
            *[*parts, "", ""][:3],
            *(*pasts, last, total, *tables, *extra),
            outputs=3,
            domain="com.microsoft",
            **{"num_heads": heads, "kv_num_heads": kv_heads, "do_rotary": int(pairs > 0), **options},
        )
        for name, present in zip(names, presents, strict=True):
            net.output(f"present.{name}", present)
        x = net.Add(x, net.dense(attended, heads * depth, WIDTH))
    return _finish(net, x).model()


def multimodal(*, hybrid):
    """As the builder writes Qwen's, with three kinds of position. A `hybrid` has a recurrent layer too."""
    net, own = Net(), {"domain": "com.microsoft"}
    ids, mask = (net.input(name, ["batch", name], np.int64) for name in ("input_ids", "attention_mask"))
    last = net.Cast(net.Sub(net.ReduceSum(mask, [1], keepdims=0), 1), to=TensorProto.INT32)
    total, x = net.Cast(net.size(mask, 1), to=TensorProto.INT32), net.embedded(ids)
    if hybrid:
        conv = net.input("past.1.conv", ["batch", WIDTH, 2])
        state = net.input("past.1.recurrent", ["batch", 2, 16, 16])
        taps = net.random.standard_normal((WIDTH, 1, 3)) / 8
        y, conv = net.CausalConvWithState(net.Transpose(x, perm=[0, 2, 1]), taps, "", conv, outputs=2, **own)
        y, rate = net.Transpose(y, perm=[0, 2, 1]), net.Sigmoid(net.dense(x, WIDTH, 2))
        heads = {"q_num_heads": 2, "kv_num_heads": 2}
        y, state = net.LinearAttention(x, y, x, state, net.Neg(rate), rate, outputs=2, **heads, **own)
        net.output("present.1.conv", conv)
        net.output("present.1.recurrent", state)
        x = net.Add(x, y)
    angles = np.arange(CONTEXT)[:, None] * 0.5 ** np.arange(8)
    turning = net.input("position_ids", [3, "batch", "input_ids"], np.int64), np.cos(angles), np.sin(angles)
    q, k, v = (net.dense(net.norm(x), WIDTH, WIDTH) for _ in range(3))
    q, k = (net.MRotaryEmbedding(y, *turning, mrope_section=[4, 2, 2], num_heads=2, **own) for y in (q, k))
    pasts = [net.input(f"past_key_values.0.{name}", ["batch", 2, "past", 16]) for name in ("key", "value")]
    y, key, value = net.GroupQueryAttention(
        q, k, v, *pasts, last, total, outputs=3, num_heads=2, kv_num_heads=2, **own
    )
    net.output("present.0.key", key)
    net.output("present.0.value", value)
    return _finish(net, net.Add(x, y)).model()


def _by_head(net, x, heads, depth):
    return net.Transpose(
        net.Reshape(net.dense(x, WIDTH, heads * depth), [0, 0, heads, depth]), perm=[0, 2, 1, 3]
    )


def _attend(net, q, k, v, bias, *, softcap=0.0, quirk=None):
    if quirk == "fused":
        q, k, v = (net.Reshape(net.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, 32]) for x in (q, k, v))
        attended = net.MultiHeadAttention(q, k, v, "", "", bias, domain="com.microsoft", num_heads=4)
        return net.dense(attended, 32, WIDTH)
    if quirk == "standard":
        net.opset = 23
        attended = net.Transpose(net.Attention(q, k, v, bias), perm=[0, 2, 1, 3])
        return net.dense(net.Reshape(attended, [0, 0, 32]), 32, WIDTH)
    scores = net.Div(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), 3.0)
    scores = net.Mul(net.Tanh(net.Div(scores, softcap)), softcap) if softcap else scores
    weights = net.Softmax(scores if bias is None else net.Add(scores, bias))
    if quirk == "widening":
        weights, v, bit = (net.Cast(x, to=TensorProto.FLOAT) for x in (weights, v, 1e-4))
        attended = net.Cast(net.Add(net.MatMul(weights, v), bit), to=TensorProto.FLOAT16)
    else:
        attended = net.MatMul(weights, v)
    return net.dense(net.Reshape(net.Transpose(attended, perm=[0, 2, 1, 3]), [0, 0, 32]), 32, WIDTH)


def _shared(net, x, kv_heads, *, tiled):
    if kv_heads == 1:
        return x
    if tiled:
        return net.Tile(x, [1, 4 // kv_heads, 1, 1])
    return net.Reshape(net.Expand(net.Unsqueeze(x, [2]), [1, 1, 4 // kv_heads, 1, 1]), [0, 4, -1, 8])


def _embedded_positions(net, own, total, quirk):
    table = net.random.standard_normal((CONTEXT, WIDTH))
    if quirk in ("counting", "flat"):
        return net.Gather(table, own if quirk == "flat" else net.Unsqueeze(own, [0]))
    if quirk == "summing":
        counts = net.Slice(net.CumSum("attention_mask", 1), net.Gather(own, [0]), [CONTEXT], [1])
        return net.Gather(table, net.Sub(counts, 1))
    positions = net.input("position_ids", ["batch", "length"], np.int64)
    if quirk == "turning":
        positions = net.Add(positions, net.Where(net.Greater(net.ReduceMax(positions), 31), 32, 0))
    return net.Gather(
        net.Slice(table, [0], net.Unsqueeze(total, [0])) if quirk == "cut" else table, positions
    )


def _plain(net, *, has_past, kv_heads=2, window=0, softcap=0.0, encoder=False, quirk=None):
    ids = net.input("input_ids", ["batch", "length"], np.int64)
    shape = ["batch", kv_heads, "past", 8]
    first = net.size(net.input("past_key_values.0.decoder.key", shape), 2) if has_past else 0
    total = net.Add(first, net.size(ids, 1))
    own = net.Range(first, total, 1)
    back = net.Sub(net.Unsqueeze(own, [1]), net.Range(0, total, 1))
    is_seen = net.GreaterOrEqual(
        back, -CONTEXT if quirk in ("acausal", "stepwise" if has_past else "prefix") else 0
    )
    is_seen = net.And(is_seen, net.Less(back, window)) if window else is_seen
    if quirk == "chunked":
        is_seen = net.And(is_seen, net.LessOrEqual(back, net.Unsqueeze(net.Mod(own, 32), [1])))
    mask = net.Cast(net.input("attention_mask", ["batch", "total"], np.int64), to=TensorProto.BOOL)
    slopes = net.Mul(net.Cast(back, to=TensorProto.FLOAT), -0.1) if quirk == "alibi" else 0.0
    bias = net.Where(net.And(is_seen, net.Unsqueeze(mask, [1, 2])), slopes, np.finfo(net.dtype).min)
    x = net.Add(net.embedded(ids), _embedded_positions(net, own, total, quirk))
    if quirk == "mixing":
        x = net.Add(x, net.Mul(net.ReduceMax(x), 1e-7))
    for layer in range(LAYERS):
        normed, caches = net.norm(x), []
        for name in (f"{layer}.decoder.key", f"{layer}.decoder.value"):
            new = _by_head(net, normed, kv_heads, 8)
            present = (
                net.Concat(net.input(f"past_key_values.{name}", shape), new, axis=2) if has_past else new
            )
            net.output(f"present.{name}", present)
            caches.append(_shared(net, present, kv_heads, tiled=quirk == "tiled"))
        q = _by_head(net, normed, 4, 8)
        if quirk == "rotating":  # from one first position
            angles = np.arange(CONTEXT)[:, None] * 0.5 ** np.arange(4)
            tables = net.Unsqueeze(first, [0]), np.cos(angles), np.sin(angles)
            q = net.RotaryEmbedding(q, *tables, domain="com.microsoft", interleaved=layer)
        x = net.Add(x, _attend(net, q, *caches, bias, softcap=softcap, quirk=quirk))
        if encoder:
            x = net.Add(x, _attend(net, _by_head(net, x, 4, 8), *_across(net, layer, has_past), None))
    return _finish(net, x)


def _across(net, layer, has_past):
    for name in (f"{layer}.encoder.key", f"{layer}.encoder.value"):
        cache = _by_head(net, net.input("encoder_hidden_states", ["batch", "frames", WIDTH]), 4, 8)
        net.output(f"present.{name}", net.name(np.zeros((0, 4, 1, 8))) if has_past else cache)
        yield net.input(f"past_key_values.{name}", ["batch", 4, "frames", 8]) if has_past else cache


def plain(*, has_past=True, dtype=np.float32, **options):
    """As Optimum writes a decoder. A `quirk` is another spelling, or what pages cannot do."""
    return _plain(Net(dtype=dtype), has_past=has_past, **options).model()


def merged(**options):
    later, first = (_plain(Net(f"{flag}/"), has_past=flag, **options) for flag in (True, False))
    net = Net()
    net.inputs = later.inputs | first.inputs
    branches = {"then_branch": later.graph(is_branch=True), "else_branch": first.graph(is_branch=True)}
    results = net.If(net.input("use_cache_branch", [1], bool), outputs=len(later.outputs), **branches)
    for name, result in zip(later.outputs, results, strict=True):
        net.output(name, result)
    return net.model()


def encoder():
    net = Net()
    net.output("last_hidden_state", net.norm(net.embedded(net.input("input_ids", ["batch", "n"], np.int64))))
    return net.model()


def prompt_of(length, seed=0):
    return np.random.default_rng([seed, length]).integers(0, 256, length).tolist()


async def collect(generator, prompt, count=None, **options):
    async with generator.generate(prompt, max_tokens=count, **{"ignore_eos": True, **options}) as tokens:
        return [token async for token in tokens]
