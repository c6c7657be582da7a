"""What callers pass to `run`, and what they may do with it afterwards."""

import numpy as np
import pytest

import trinn
from tests.doubles import chain, dense, named, sample
from tests.support import OPENCL
from trinn import graph as g


@pytest.fixture(params=["cpu", "reference", OPENCL])
async def runtime(request):
    async with trinn.open_runtime(backends=[request.param]) as runtime:
        yield runtime


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


async def test_odd_arrays_give_the_answer_of_a_clean_copy(runtime):
    model, x = await runtime.load(chain(2, shape=("rows", 4))), sample(6, 4)
    odd = [np.asfortranarray(x), x[::-1, ::-1], np.broadcast_to(x[0], (6, 4)), read_only(x), x.astype(">f4")]
    for array in [*odd, sample(12, 8)[::2, ::2], unaligned(x)]:
        clean = (await model.run(np.array(array, np.float32, order="C")))["y"]
        results = [await model.run(array), await model.run({"x": array}), *await model.run_all([array])]
        async with model.stream([array]) as streamed:
            results += [outputs async for outputs in streamed]
        for outputs in results:
            np.testing.assert_array_equal(outputs["y"], clean, strict=True)


async def test_a_good_request_does_not_excuse_the_next(runtime):
    model, x = await runtime.load(chain(2, shape=("rows", 4))), sample(6, 4)
    for bad in [x.astype(np.int32), x.reshape(4, 6), {"z": x}, {"x": x, "z": x}, {"x": None}, {}, None]:
        await model.run(x)
        with pytest.raises(trinn.InputError):
            await model.run(bad)


async def test_no_result_changes_when_buffers_are_reused(runtime):
    model, camera = await runtime.load(chain(2)), sample()
    expected = [(await model.run(sample(seed=seed)))["y"].copy() for seed in range(101)]

    def frames():
        for seed in range(101):
            camera[...] = sample(seed=seed)
            yield camera

    one_by_one = [await model.run(frame) for frame in frames()]
    async with model.stream(frames(), in_flight=8) as results:
        streamed = [outputs async for outputs in results]
    for kept in (one_by_one, streamed, await model.run_all(frames())):
        np.testing.assert_array_equal([outputs["y"] for outputs in kept], expected)


async def test_every_output_is_the_callers_own_in_the_models_order(runtime):
    x = g.placeholder("x", np.float32, [1, 4])
    y = dense(x, "a")
    graph = g.Graph(
        [x], {"z": y, "same": y, "flat": g.reshape(y, [4]), "echo": x, "fixed": g.constant([1, 2])}
    )
    model, given = await runtime.load(graph), sample()
    first, second = await model.run(given), await model.run(given)
    assert list(first) == [info.name for info in model.outputs] == ["z", "same", "flat", "echo", "fixed"]
    arrays = [given, *first.values(), *second.values()]
    assert all(array.flags.writeable for array in arrays)
    assert sum(np.shares_memory(one, other) for one in arrays for other in arrays) == len(arrays)


async def test_a_batch_of_nothing(runtime):
    x = g.placeholder("x", np.float32, ["batch", 5, 5, 2])
    pooled = g.reduce(g.conv(x, sample(3, 3, 3, 2)), "mean", [1, 2], keep_axes=True)
    model = await runtime.load(g.Graph([x], {"y": g.reshape(pooled, [-1, 3])}))
    assert (await model.run(sample(0, 5, 5, 2)))["y"].shape == (0, 3)


async def test_a_bad_index_fails_its_request_alone(runtime):
    ids = g.placeholder("ids", np.int64, ["tokens"])
    with named("embed", "Gather"):
        model = await runtime.load(g.Graph([ids], {"y": g.gather(g.constant(sample(9, 4)), ids)}, name="net"))
    for _ in range(2):  # the second time a tiny plan runs in place
        with pytest.raises(trinn.KernelError, match=r'net: Gather "embed": .*out of range'):
            await model.run(np.array([1, 9]))
        np.testing.assert_array_equal((await model.run(np.array([1, -1])))["y"], sample(9, 4)[[1, -1]])


@pytest.fixture
async def encoder():
    ids = g.placeholder("ids", np.int32, ["batch", "sequence"])
    mask = g.placeholder("mask", np.float32, ["batch", "sequence"])
    with named("masking", "Mul"):
        graph = g.Graph([ids, mask], {"y": g.cast(ids, np.float32) * mask}, name="encoder")
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        yield await runtime.load(graph)


IDS, MASK = np.ones((1, 3), np.int32), np.ones((1, 3), np.float32)
WANTED = 'encoder: input "ids" must be int32 [batch, sequence], got'


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"ids": MASK, "mask": MASK}, f"{WANTED} float32 [1, 3]."),
        ({"ids": IDS.astype(np.int64), "mask": MASK}, f"{WANTED} int64 [1, 3]."),
        ({"ids": IDS[0], "mask": MASK}, f"{WANTED} int32 [3]."),
        ({"ids": None, "mask": MASK}, f"{WANTED} NoneType."),
        ({"ids": [[0.5]], "mask": MASK}, f"{WANTED} float64 [1, 1]."),
        ({"ids": [[1], [1, 2]], "mask": MASK}, f"{WANTED} a list that is no such array"),
        ({"ids": [[2**40]], "mask": MASK}, "a number is out of range for int32"),
        ({"ids": IDS}, 'input "mask" float32 [batch, sequence] is missing'),
        ({"ids": IDS, "mask": MASK, "extra": MASK}, 'there is no input "extra"'),
        ({"ids": IDS, "msk": MASK}, 'and got "ids", "msk".'),
        (IDS, "give the inputs as a mapping by name"),
        (
            {"ids": IDS, "mask": MASK[:, :2]},
            'do not fit Mul "masking": shapes [1, 3] and [1, 2] do not broadcast',
        ),
        ({"ids": IDS, "mask": MASK[:, :2]}, '"mask" [1, 2] for float32 [batch, sequence]'),
    ],
)
async def test_a_wrong_input_is_named_with_what_is_wanted_and_what_came(encoder, inputs, message):
    with pytest.raises(trinn.InputError) as caught:
        await encoder.run(inputs)
    assert message in str(caught.value)
    assert (await encoder.run({"ids": [[1, 2]], "mask": [[1, 0.5]]}))["y"].tolist() == [[1, 1]]


async def test_a_fixed_size_must_match():
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        model = await runtime.load(chain(1))
        with pytest.raises(trinn.InputError, match=r'"x" must be float32 \[1, 4\], got float32 \[2, 4\]'):
            await model.run(sample(2, 4))


async def test_run_all_raises_one_error_as_itself(encoder):
    with pytest.raises(trinn.InputError):
        await encoder.run_all([{"ids": IDS, "mask": MASK}, {}, {}])
    with pytest.raises(TypeError, match="got one mapping"):
        await encoder.run_all({"ids": IDS, "mask": MASK})
    assert await encoder.run_all([]) == []
