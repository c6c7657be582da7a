"""Models that are compiled further once requests tell their ranks, lengths or branches."""

import gc
import inspect
import sys
import weakref

import numpy as np
import onnx
import pytest
import trio
import trio.testing

import trinn
from tests.graph.onnx.models import noise, run_peer
from tests.graph.onnx.test_programs import parse
from tests.graph.tflite.harness import run_litert
from tests.graph.tflite.programs import add_if, add_while
from tests.graph.tflite.writer import Writer, options
from trinn import graph as g
from trinn.api import compiling
from trinn.api.variants import VARIANTS_KEPT

YES, NO = np.array(True), np.array(False)

CLASSIFIER = parse("""g (float[N, 3, L] x) => (float[] y) {
    pooled = GlobalAveragePool(x)
    logits = Squeeze(pooled)
    y = Softmax<axis = 1>(logits)
}""")
FLATTEN = parse("g (float[] x) => (float[] y) { flat = Flatten(x) y = Neg(flat) }")


def opened(**settings):
    return trinn.open_runtime(backends=["cpu"], threads=1, **settings)


@pytest.fixture
def compilations(monkeypatch):
    """The name of each graph that is compiled."""
    names, analyse = [], compiling.analyse

    def noting(*arguments):
        analysis = analyse(*arguments)
        names.append(analysis.graph.name)
        return analysis

    monkeypatch.setattr(compiling, "analyse", noting)
    return names


def shaped(*shapes, **others):
    return [{"x": noise(*shape), **others} for shape in shapes]


def squeezed_if_one(source, result):
    """What PyTorch exports for `squeeze(0)` of a size that may vary."""
    return f"""{result}_rows = Shape<end = 1>({source})
        {result}_is_one = Equal({result}_rows, one)
        {result} = If({result}_is_one) <
            then_branch = a () => (float[] fewer) {{ fewer = Squeeze({source}, zero) }},
            else_branch = b () => (float[] same) {{ same = Identity({source}) }}>"""


NUMBERS = "<int64[1] zero = {0}, int64[1] one = {1}, int64 first = {0}, float[3, 2] w = {1, 2, 3, 4, 5, 6}>"

VALID = {
    "squeeze": (CLASSIFIER, shaped((2, 3, 1), (5, 3, 4))),
    "no shape": (FLATTEN, shaped((2, 2, 2), (3,), (4, 1, 2, 2))),
    "squeeze of one axis": (
        f"""g (float[N, 3] x) => (float[] y, float[] early) {NUMBERS} {{
        early = Abs(x) {squeezed_if_one("x", "s")} product = MatMul(s, w) y = Transpose(product) }}""",
        shaped((1, 3), (2, 3), (1, 3)),
    ),
    "two cuts": (
        """g (float[N, M, 3] x) => (float[] y) {
        a = Squeeze(x) b = Transpose(a) c = ReduceMax<keepdims = 1>(b) d = Mul(b, c) e = Squeeze(d)
        y = LogSoftmax<axis = 0>(e) }""",
        shaped((1, 1, 3), (2, 1, 3), (2, 4, 3)),
    ),
    "shapes of unknown length": (
        """g (float[N] x, int64[K] s) => (float[] y) {
        a = Reshape(x, s) b = ConstantOfShape(s) c = Expand(a, s) d = Add(b, c) y = Transpose(d) }""",
        [{"x": noise(6), "s": np.array(sizes)} for sizes in ([6], [2, 3], [3, 2], [1, 2, 3])],
    ),
    "widths of unknown length": (
        "g (float[N, M] x, int64[K] p, int64[J] r) => (float[] y) { a = Pad(x, p) y = Tile(a, r) }",
        shaped((2, 3), (1, 1), p=np.array([0, 1, 2, 0]), r=np.array([2, 1])),
    ),
    "inside branches": (
        """g (float[N, 3] x, bool c, bool d) => (float[] y) {
        s = Squeeze(x)
        z = If(c) <then_branch = a () => (float[] p) {
            p = If(d) <then_branch = aa () => (float[] pp) { ss = Squeeze(x) pp = Transpose(ss) },
                       else_branch = ab () => (float[] pq) { pq = Flatten<axis = 0>(s) }> },
            else_branch = b () => (float[] q) { q = Neg(x) }>
        y = Softmax<axis = 0>(z) }""",
        [each for c in (YES, NO) for d in (YES, NO) for each in shaped((1, 3), (2, 3), c=c, d=d)],
    ),
    "before a branch": (
        """g (float[N, 3] x, bool c) => (float[] y) {
        s = Squeeze(x) t = Transpose(s)
        y = If(c) <then_branch = a () => (float[] p) { p = Abs(t) },
                   else_branch = b () => (float[] q) { q = Neg(x) }> }""",
        [each for c in (YES, NO) for each in shaped((1, 3), (2, 3), c=c)],
    ),
    "a rank that grows in a loop": (
        f"""g (float[N, 3] x, int64 n) => (float[] y, float[] sums) {NUMBERS} {{
        last, sums = Loop(n, , x) <body = g (int64 i, bool c, float[] v) => (bool d, float[] u, float[] s) {{
            d = Identity(c) t = Transpose(v) u = Unsqueeze(t, zero) s = ReduceSum<keepdims = 0>(t) }}>
        y = Flatten(last) }}""",
        [{"x": noise(2, 3), "n": np.array(turns)} for turns in (1, 3, 12)],
    ),
    "a scan that reads from outside": (
        """g (float[] x, float[2] k) => (float[] y) {
        y = Scan(x) <num_scan_inputs = 1, scan_input_axes = [-1], body = turn (float[] v) => (float[2] u) {
            s = ReduceSum<keepdims = 0>(v) u = Mul(s, k) }> }""",
        shaped((3, 2), (3, 4, 2), k=noise(2)),
    ),
    "a sequence": (
        f"""g (float[] x) => (float[] y) {NUMBERS} {{
        parts = SplitToSequence<axis = -1, keepdims = 0>(x) more = SequenceErase(parts, first)
        y = ConcatFromSequence<axis = 0, new_axis = 1>(more) }}""",
        shaped((3,), (2, 4)),
    ),
    "an operator that its opset lacks": (
        parse(
            """g (float[] x, float[2, 3] k) => (float[] y, float[] mean) {
            y, mean = LayerNormalization<axis = -2>(x, k) }""",
            opset=14,
        ),
        shaped((2, 3), (4, 2, 3), k=noise(2, 3)),
    ),
    "a function": (
        """g (float[] x) => (float[] y) { y = own.Turned(x) }
        <domain: "own", opset_import: ["" : 19]> Turned (a) => (b) { b = Transpose(a) }""",
        shaped((2, 3), (2, 3, 4)),
    ),
}


@pytest.mark.parametrize(("source", "requests"), VALID.values(), ids=VALID)
async def test_answers_agree_with_onnx_runtime(source, requests):
    source = parse(source) if isinstance(source, str) else source
    async with opened() as runtime:
        model = await runtime.load(source)
        for feeds, outputs in zip(requests, await model.run_all(requests), strict=True):
            for actual, expected in zip(outputs.values(), run_peer(source, feeds), strict=True):
                np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


async def test_a_rank_that_does_not_fit_fails_only_its_own_request():
    async with opened() as runtime:
        model = await runtime.load(CLASSIFIER)
        with pytest.raises(trinn.InputError, match='Softmax "y": axis 1 is out of range for rank 1'):
            await model.run(noise(1, 3, 1))
        assert (await model.run(noise(2, 3, 1)))["y"].shape == (2, 3)


async def test_integer_weights_after_a_cut_are_multiplied_as_integers():
    source = parse("""g (uint8[N, M, 3] x) => (int32[] y) <int8[3, 2] w = {1, 2, 3, 4, 5, -6}> {
        rows = Squeeze(x) y = MatMulInteger(rows, w) }""")
    feeds = {"x": np.arange(12, dtype=np.uint8).reshape(1, 4, 3)}
    async with opened() as runtime:
        model = await runtime.load(source)
        np.testing.assert_array_equal((await model.run(feeds))["y"], run_peer(source, feeds)[0], strict=True)
        assert "IntegerMatMul" in str(model.explain())


@pytest.mark.parametrize(("other", "is_cut"), [("Relu(x)", False), ("Relu(z)", True)])
async def test_a_branch_on_sizes_that_must_be_equal_is_settled_at_load(other, is_cut):
    source = parse(f"""g (float[N, 3] x, float[N, 3] z) => (float[] y) {NUMBERS} {{
        other = {other} mine = Shape<end = 1>(x) its = Shape<end = 1>(other) is_same = Equal(mine, its)
        s = If(is_same) <then_branch = a () => (float[] p) {{ p = Identity(x) }},
                         else_branch = b () => (float[] q) {{ q = Unsqueeze(x, zero) }}>
        y = Transpose(s) }}""")
    async with opened() as runtime:
        model = await runtime.load(source)
        assert ("compiled as requests come" in str(model.explain())) == is_cut
        for feeds in ({"x": noise(2, 3), "z": noise(rows, 3)} for rows in (2, 4)):
            np.testing.assert_array_equal(
                (await model.run(feeds))["y"], run_peer(source, feeds)[0], strict=True
            )


async def test_each_rank_is_compiled_once_whatever_the_sizes(compilations):
    async with opened() as runtime:
        model = await runtime.load(FLATTEN)
        assert not compilations and not model.explain().actors
        assert 'compiled as requests come, from Flatten "flat" on' in str(model.explain())
        await model.run_all([noise(rows, 3) for rows in range(1, 20)])
        assert len(compilations) == len(model.explain().actors) == 1
        async with model.stream([noise(2, 3, 4), noise(4, 4), noise(1, 1, 5)]) as results:
            assert [outputs["y"].shape async for outputs in results] == [(2, 12), (4, 4), (1, 5)]
        assert len(compilations) == 2


async def test_few_variants_are_kept_and_closing_frees_them():
    async with opened() as runtime:
        model = await runtime.load(FLATTEN)
        for rank in range(1, VARIANTS_KEPT + 4):
            await model.run(noise(*[2] * rank))
        await trio.testing.wait_all_tasks_blocked()
        assert runtime.statistics().actors == VARIANTS_KEPT
        await model.aclose()
        statistics = runtime.statistics()
        assert statistics.actors == statistics.backends["cpu"].pooled_bytes == 0


async def test_a_cancelled_request_leaves_its_compilation_running(compilations):
    async with opened() as runtime:
        model = await runtime.load(FLATTEN)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(model.run, noise(2, 3))
            await trio.lowlevel.checkpoint()
            await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
        assert (await model.run(noise(4, 3)))["y"].shape == (4, 3)
        assert len(compilations) == 1


@pytest.mark.parametrize("steps", [1, 3, 10, 30, 100])
async def test_closing_while_it_compiles_leaves_nothing(steps):
    async def run():
        with pytest.raises(trinn.ClosedError):
            while True:
                await model.run(noise(2, 3, 1))

    async with opened() as runtime, trio.open_nursery() as nursery:
        model = await runtime.load(CLASSIFIER)
        nursery.start_soon(run)
        for _ in range(steps):
            await trio.to_thread.run_sync(int)
        await model.aclose()
        assert runtime.statistics().actors == runtime.statistics().backends["cpu"].constant_bytes == 0


async def test_a_model_may_be_cut_more_often_than_python_recurses():
    chain = " ".join(f"s{n} = Squeeze(x{n}) x{n + 1} = Transpose(s{n})" for n in range(60))
    limit = sys.getrecursionlimit()
    async with opened() as runtime:
        model = await runtime.load(parse(f"g (float[N, M] x0) => (float[] x60) {{ {chain} }}"))
        await model.run(noise(2, 3))
        sys.setrecursionlimit(len(inspect.stack(0)) + 50)
        try:
            outputs = await model.run(noise(4, 5))
            await model.aclose()
        finally:
            sys.setrecursionlimit(limit)
    np.testing.assert_array_equal(outputs["x60"], noise(4, 5))


async def test_a_dropped_model_frees_its_variants():
    async with opened() as runtime:
        await (await runtime.load(projection(noise(3, 3)))).run(noise(3))
        await runtime.run_sync(gc.collect)
        await trio.testing.wait_all_tasks_blocked()
        assert runtime.statistics().actors == runtime.statistics().backends["cpu"].constant_bytes == 0


def projection(weights):
    x = g.placeholder("x", np.float32, None)
    return g.Graph([x], {"y": g.softmax(g.matmul(x, weights), axis=0)})


async def test_idle_variants_give_way_under_a_memory_limit():
    weights = noise(512, 512)
    async with opened(memory_limit=weights.nbytes * 3 // 2) as runtime:
        model = await runtime.load(projection(weights))
        for shape in [(512,), (2, 512), (2, 2, 512), (512,)]:
            assert (await model.run(noise(*shape)))["y"].shape == shape
        with pytest.raises(trinn.MemoryLimitError):
            await model.run(noise(1024, 512))


async def test_a_built_graph_keeps_the_weights_that_it_was_loaded_with():
    weights, x = noise(3, 4), noise(3)
    expected = np.exp(x @ weights) / np.exp(x @ weights).sum()
    async with opened() as runtime:
        model = await runtime.load(projection(weights))
        weights[...] = 0
        np.testing.assert_allclose((await model.run(x))["y"], expected, rtol=1e-5)


async def test_the_weights_before_a_cut_are_not_kept_twice():
    weights, x = noise(3, 4), g.placeholder("x", np.float32, [None, 3])
    sizes = g.placeholder("sizes", np.int64, [None])
    graph = g.Graph([x, sizes], {"y": g.softmax(g.reshape(g.matmul(x, weights), sizes), axis=0)})
    alive = weakref.ref(weights)
    async with opened() as runtime:
        model = await runtime.load(graph)
        del graph, weights
        await runtime.run_sync(int)
        gc.collect()
        assert alive() is None
        assert (await model.run({"x": noise(2, 3), "sizes": [4, 2]}))["y"].shape == (4, 2)


@pytest.mark.parametrize("is_external", [False, True])
async def test_a_deferred_operator_needs_its_file_no_more(tmp_path, is_external):
    source = parse("""g (float[] x) => (float[] y) {
        y = Scan(x) <num_scan_inputs = 1, scan_input_axes = [-1], body = turn (float[] v) => (float[] u) {
            u = Mul(v, k) }> }""")
    body = next(each.g for each in source.graph.node[0].attribute if each.name == "body")
    body.initializer.append(onnx.numpy_helper.from_array(noise(2000), "k"))
    onnx.save(source, tmp_path / "model.onnx", save_as_external_data=is_external, location="data")
    async with opened() as runtime:
        model = await runtime.load(tmp_path / "model.onnx")
        for file in tmp_path.iterdir():
            file.unlink()
        np.testing.assert_array_equal((await model.run([1, 2]))["y"], [noise(2000), 2 * noise(2000)])


async def test_state_may_change_its_rank():
    source = parse(f"""g (float[] state, float step) => (float[] next, float[] y) {NUMBERS} {{
        sum = Add(state, step) next = Unsqueeze(sum, zero) y = Transpose(sum) }}""")
    async with opened() as runtime:
        session = (await runtime.load(source)).stateful({"state": "next"}, initial={"state": [0, 10]})
        assert [(await session.run(1))["y"].tolist() for _ in range(2)] == [[1, 11], [[2], [12]]]


async def test_batching_is_refused_with_the_reason():
    async with opened() as runtime:
        with pytest.raises(trinn.UnsupportedError, match=r'cannot be batched: .* Softmax "y" needs'):
            await runtime.load(CLASSIFIER, batch=trinn.Batch(max_size=4))


async def test_pins_reach_past_a_cut():
    async with opened() as runtime:
        model = await runtime.load(CLASSIFIER, pins={"Softmax": "reference"})
        await model.run(noise(2, 3, 2))
        assert [actor.backend for actor in model.explain().actors] == ["cpu", "reference"]
        with pytest.raises(trinn.UnsupportedError, match='did you mean "Softmax"'):
            await runtime.load(CLASSIFIER, pins={"Softmx": "reference"})


async def test_the_rule_of_a_custom_operator_sees_a_rank():
    @g.custom_operator("Signs", results=lambda x: [(bool, x.shape[::-1])])
    def signs(x):
        return x.T > 0

    async with opened() as runtime:
        model = await runtime.load(parse("g (float[] x) => (bool[] y) { s = own.Signs(x) y = Not(s) }"))
        assert (await model.run([[1, -1]]))["y"].tolist() == [[False], [True]]


# What does not run need not fit

MISFITS = {
    "reshape": ("q = Reshape(x, wide)", trinn.InputError, r"cannot reshape \[4\] to \[2, 3\]"),
    "constants": ("q = Reshape(w, square)", trinn.InputError, r"cannot reshape \[3, 2\] to \[2, 2\]"),
    "broadcast": ("q = Add(x, w)", trinn.InputError, "do not broadcast"),
    "axis": ("s = Softmax<axis = 2>(x) q = Transpose(s)", trinn.InputError, "axis 2 is out of range"),
    "size": ("s = Shape(x) n = Gather(s, wide) q = Reshape(x, n)", trinn.Error, "out of range"),
    "quotient": ("n = Div(wide, zero) q = Cast<to = 1>(n)", trinn.KernelError, "zero"),
}
SHAPES = NUMBERS.replace(">", ", int64[2] square = {2, 2}, int64[2] wide = {2, 3}>")


@pytest.mark.parametrize(("nodes", "error", "message"), MISFITS.values(), ids=MISFITS)
async def test_a_branch_must_fit_only_if_it_is_taken(nodes, error, message):
    source = parse(f"""g (float[4] x, bool c) => (float[] y) {SHAPES} {{
        y = If(c) <then_branch = a () => (float[] p) {{ p = Reshape(x, square) }},
                   else_branch = b () => (float[] q) {{ {nodes} }}> }}""")
    async with opened() as runtime:
        model = await runtime.load(source)
        assert (await model.run({"x": [1, 2, 3, 4], "c": True}))["y"].tolist() == [[1, 2], [3, 4]]
        with pytest.raises(error, match=message):
            await model.run({"x": [1, 2, 3, 4], "c": False})


@pytest.mark.parametrize(("nodes", "error", "message"), MISFITS.values(), ids=MISFITS)
async def test_a_body_must_fit_only_if_it_runs(nodes, error, message):
    source = parse(f"""g (float[4] given, int64 n) => (float[] y) {SHAPES} {{
        y = Loop(n, , given) <body = turn (int64 i, bool c, float[] x) => (bool d, float[] q) {{
            d = Identity(c) {nodes} }}> }}""")
    async with opened() as runtime:
        model = await runtime.load(source)
        assert (await model.run({"given": [1, 2, 3, 4], "n": 0}))["y"].tolist() == [1, 2, 3, 4]
        with pytest.raises(error, match=message):
            await model.run({"given": [1, 2, 3, 4], "n": 1})


async def test_so_it_is_where_only_the_passes_see_the_misfit():
    """Exporters replace each -1 before they expand, which hides the sizes until that is simplified."""
    source = parse("""g (float[N, 4] x, bool c) => (float[] y)
        <int64[1] three = {3}, int64[2] ones = {1, 1}, int64[2] rest = {-1, -1}> {
        y = If(c) <then_branch = a () => (float[] p) { p = Neg(x) }, else_branch = b () => (float[] q) {
            n = Shape<end = 1>(x) s = Concat<axis = 0>(n, three) e = Equal(s, rest) t = Where(e, ones, s)
            wider = Expand(x, t) q = Add(wider, x) }> }""")
    async with opened() as runtime:
        model = await runtime.load(source)
        assert (await model.run({"x": [[1, 2, 3, 4]], "c": True}))["y"].tolist() == [[-1, -2, -3, -4]]
        with pytest.raises(trinn.InputError, match="do not broadcast"):
            await model.run({"x": [[1, 2, 3, 4]], "c": False})


def reshaped(writer, x, *sizes):
    return writer.apply("RESHAPE", [x, writer.constant(np.int32(sizes))], "reshaped")


def tflite_if():
    writer, arms = Writer(), []
    for sizes in (2, 2), (2, 3):
        arm = writer.subgraph()
        arms.append(arm.close([reshaped(arm, arm.input("x", np.float32, [4]), *sizes)]))
    y = add_if(writer, [writer.input("c", bool, []), writer.input("x", np.float32, [4])], *arms)
    return writer.finish([y]), YES, NO, [[1, 2], [3, 4]]


def tflite_while():
    writer = Writer()
    count, x = writer.input("c", np.int32, []), writer.input("x", np.float32, [4])
    _, y = add_while(writer, count, [x], lambda body, x: [reshaped(body, x, 2, 3)])
    return writer.finish([y]), np.int32(0), np.int32(1), [1, 2, 3, 4]


@pytest.mark.parametrize("program", [tflite_if, tflite_while])
async def test_a_tflite_subgraph_must_fit_only_if_it_runs(program):
    file, skipping, running, expected = program()
    async with opened() as runtime:
        model = await runtime.load(file)
        (result,) = (await model.run({"x": [1, 2, 3, 4], "c": skipping})).values()
        assert result.tolist() == expected
        with pytest.raises(trinn.InputError, match=r'RESHAPE "reshaped": cannot reshape \[4\] to \[2, 3\]'):
            await model.run({"x": [1, 2, 3, 4], "c": running})


async def test_a_tflite_squeeze_follows_each_request():
    writer = Writer()
    x = writer.input("x", np.float32, [1, 1, 3], signature=[-1, -1, 3])
    bare = writer.apply("SQUEEZE", [x], "bare", options("Squeeze"))
    file = writer.finish(
        [writer.apply("SUM", [bare, writer.constant(np.int32([0]))], "y", options("Reducer"))]
    )
    async with opened() as runtime:
        model = await runtime.load(file)
        for feeds in shaped((1, 1, 3), (2, 1, 3), (2, 4, 3)):
            expected = run_litert(file, feeds)["y"]
            np.testing.assert_allclose((await model.run(feeds))["y"], expected, rtol=1e-5, strict=True)
