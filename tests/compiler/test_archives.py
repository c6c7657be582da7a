"""Records come back from an archive as they went in, or are refused."""

import itertools
import os
from array import array
from collections import Counter, defaultdict

import numpy as np
import pytest

from trinn.backends.cpu import CpuBackend
from trinn.backends.cpu.kernels import _choose
from trinn.backends.cpu.native import Native, wanted
from trinn.compiler.archives import Archive, read_archive
from trinn.compiler.flattening import Unstorable, unflatten
from trinn.compiler.numbering import Numbering
from trinn.compiler.plan import View
from trinn.graph import ops
from trinn.graph.dims import unknown
from trinn.graph.narrow import BFLOAT16
from trinn.testing import suite
from trinn.testing.cases import CASES
from trinn.testing.harness import opened

ROOM = 1 << 30
VALUES = [
    [f"line\n{number}" for number in range(3000)],
    (None, True, 1, 1.0, -0.0, float("inf"), "1", "\udcff", b"\xff", ..., slice(1, None), range(3)),
    [{1: [2]}, {3}, frozenset(), Counter("aab"), defaultdict(set, a={1}), array("q", [-1])],
    (np.float32(0.1), np.bool_(True), BFLOAT16, np.ones((0, 2)), np.array(3, BFLOAT16), np.eye(3)[::-1, :2]),
    (np.array([[unknown(label="n"), None]], object), np.broadcast_to(np.int8(2), (200, 200))),
    (View(1, 2), Numbering(a=0), ops.Transpose((1, 0))),
]


def stored(root, path, name_of=lambda _: None, named=None, archive=None):
    archive = archive or Archive(path, ROOM)
    with archive.draft:
        archive.finish(root, name_of)
        archive.draft.publish()
    return read_archive(path, named)


@pytest.mark.parametrize("value", VALUES)
def test_values_keep_their_types_and_contents(value, tmp_path):
    copy = stored(value, tmp_path / "archive")
    assert repr(copy) == repr(value)
    assert list(map(type, copy)) == list(map(type, value))


def test_what_was_one_object_still_is(tmp_path):
    first, second, long = stored([shared := np.arange(9999), shared, 1 << 20000], tmp_path / "archive")
    assert first is second and long == 1 << 20000


class Foreign(ops.MatMul):
    pass


@pytest.mark.parametrize("value", [len, stored, Foreign(), ops.MatMul, itertools.count(), np.zeros(1, ">f4")])
def test_what_is_not_plain_data_is_refused(value, tmp_path):
    with pytest.raises(Unstorable):
        stored([value], tmp_path / "archive")
    assert not list(tmp_path.iterdir())


def test_stowed_arrays_come_back_and_equal_ones_are_written_once(tmp_path):
    square = np.arange(40_000, dtype=np.float32).reshape(200, 200)
    arrays = [square, square.copy(), square.T, square.view(np.int32), square.reshape(-1), square[:2]]
    archive = Archive(path := tmp_path / "archive", ROOM)
    copies = stored(list(map(archive.stow, arrays)), path, archive=archive)
    for copy, original in zip(copies, arrays, strict=True):
        np.testing.assert_array_equal(copy, original, strict=True)
    assert copies[0] is copies[1]
    assert path.stat().st_size // square.nbytes == 4


@pytest.mark.parametrize(
    ("maker", "module", "name"),
    [
        ("construct", "os", "getpid"),
        ("construct", "trinn.compiler.archives", "Path"),
        ("construct", "trinn.compiler.archives", "Archive"),
        ("record", "trinn.compiler.archives", "read_archive"),
    ],
)
def test_a_table_cannot_call_a_function(maker, module, name):
    with pytest.raises(Unstorable):
        unflatten([{"maker": maker, "module": module, "name": name}, [0]], None)


def test_a_table_cannot_call_what_its_reader_supplies():
    with pytest.raises(LookupError):
        unflatten([{"named": "backend"}, [0]], lambda _: lambda: pytest.fail("it was called"))


@pytest.mark.skipif(os.name == "nt", reason="a mapped file cannot be replaced there")
def test_arrays_outlive_their_file(tmp_path):
    old = stored(np.arange(100_000), tmp_path / "archive")
    new = stored(np.zeros(10_000), tmp_path / "archive")
    (tmp_path / "archive").unlink()
    assert (old == np.arange(100_000)).all() and not new.any()


class ThroughArchives(CpuBackend):
    """Runs the stored copy of each kernel, as a warm start would."""

    def __init__(self, path):
        super().__init__(threads=2)
        self.path = path

    def prepare(self, node):
        with self.preparing(lambda: None):
            contents = set()
            for _ in range(2):
                op, kernel = stored(
                    (node.op, CpuBackend.prepare(self, node)), self.path, self.name_of, self.named
                )
                contents.add(self.path.read_bytes())
            assert len(contents) == 1, "the kernel holds an address, or something else that varies"
        assert type(op) is type(node.op)
        return kernel


def test_every_kernel_runs_from_an_archive(tmp_path, monkeypatch):
    """A new op or kernel that is not plain data fails here. Of each kind, the first two cases are run."""

    def address(kernel):
        assert wanted.get() is not None, "a kernel must take addresses in `_prepare`, and keep them"
        return usual(kernel)

    seen, usual = Counter(), Native.address.fget
    with opened(ThroughArchives(tmp_path / "archive")) as bench:
        monkeypatch.setattr(Native, "address", property(address))
        for case in CASES:
            if bench.backend.supports(node := case.node()) is True:
                seen[kind := (_choose(node), type(case.op))] += 1
                if seen[kind] <= 2:
                    assert suite.check(bench, case, gaps=False) is None, case.name
            else:  # `reference` runs it, and its kernel is just the op
                assert type(stored(case.op, tmp_path / "op")) is type(case.op)
    assert len(seen) > 30
