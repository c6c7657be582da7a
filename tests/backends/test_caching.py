"""Who may read and write the cache's files, and which of them are evicted."""

import os
import time

import pytest

from trinn.backends.caching import MODELS, cache_path, read_entry, write_entry

NAME = f"{'a' * 32}.bin"

on_posix = pytest.mark.skipif(os.name == "nt", reason="files have no modes there")


@pytest.fixture(autouse=True)
def _cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRINN_CACHE", str(tmp_path / "cache"))


@on_posix
def test_no_other_user_can_write_whatever_the_umask():
    umask = os.umask(0)
    try:
        for folder in ("cpu", MODELS):
            write_entry(cache_path(folder, NAME), b"code")
    finally:
        os.umask(umask)
    modes = {"": 0o755, "cpu": 0o755, f"cpu/{NAME}": 0o644, MODELS: 0o700}
    assert {name: cache_path(name).stat().st_mode & 0o777 for name in modes} == modes


@pytest.mark.skipif(os.name == "nt" or os.geteuid() != 0, reason="only root can give files away")
@pytest.mark.parametrize(("owner", "is_trusted"), [(0, True), (1001, True), (1002, True), (1003, False)])
def test_a_strangers_entry_is_made_again(monkeypatch, owner, is_trusted):
    write_entry(path := cache_path("cpu", NAME), b"theirs")
    monkeypatch.setattr(os, "geteuid", lambda: 1001)
    os.chown(cache_path(), 1002, -1)
    os.chown(path, owner, -1)
    assert read_entry(path) == (b"theirs" if is_trusted else None)
    write_entry(path, b"ours")
    assert read_entry(path) == b"ours"


@on_posix
def test_nothing_is_written_through_a_link(tmp_path):
    (notes := tmp_path / "notes").write_text("the user's")
    cache_path("cpu").mkdir(parents=True)
    (path := cache_path("cpu", NAME)).symlink_to(notes)
    write_entry(path, b"code")
    assert (notes.read_text(), read_entry(path)) == ("the user's", b"code")


def test_a_model_goes_before_an_older_kernel_that_is_in_use(monkeypatch):
    write_entry(kernel := cache_path("cpu", NAME), bytes(10))
    os.utime(kernel, (time.time() - 3600,) * 2)
    monkeypatch.setenv("TRINN_CACHE_LIMIT", "1500")
    first, second = (cache_path(MODELS, f"{letter * 32}.bin") for letter in "ab")
    write_entry(first, bytes(1000))
    os.utime(first, (time.time() - 60,) * 2)
    write_entry(second, bytes(1000))
    assert [path.exists() for path in (kernel, first, second)] == [True, False, True]


def test_tunings_and_timings_are_never_evicted(monkeypatch):
    monkeypatch.setenv("TRINN_CACHE_LIMIT", "1")
    for folder in ("gpu", "profiles", "cpu", MODELS):
        write_entry(cache_path(folder, NAME), b"contents")
    assert {path.parent.name for path in cache_path().rglob(NAME)} == {"gpu", "profiles"}
    write_entry(of_first_release := cache_path("opencl", f"tunings-{'c' * 32}.dat"), b"contents")
    assert of_first_release.exists()
