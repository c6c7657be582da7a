import re
import sys


def rows(out):
    return {cells[0]: cells[1:] for cells in (re.split("  +", line) for line in out.splitlines())}


def test_each_backend_is_listed_with_its_config(command, plugins):
    outcome = command("devices")
    assert (outcome.status, outcome.err) == (0, "")
    listed = rows(outcome.out)
    assert listed["reference"] == ["numpy", "host", "NHWC", "yes", "all"]
    assert listed["twin"] == ["numpy", "host", "NCHW", "no", "float32"]
    assert "thread" in listed["cpu"][0]
    assert listed["absent"][0] == listed["unplugged"][0] == "unusable"
    assert re.search("^absent: .*AttributeError.*reinstall", outcome.out, re.MULTILINE)
    assert re.search("^unplugged: .*no cable.*reinstall", outcome.out, re.MULTILINE)


def test_a_missing_driver_comes_with_its_remedy(command, monkeypatch):
    monkeypatch.setattr("trinn.backends.opencl.list_devices", list)
    outcome = command("devices")
    assert outcome.status == 0
    assert rows(outcome.out)["opencl"][0] == "unusable"
    assert "pip install 'pyopencl[pocl]'" in outcome.out
    assert "Default: cpu, then reference" in outcome.out


def test_an_opencl_library_that_cannot_load_hides_no_other_backend(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "trinn.backends.opencl", None)
    outcome = command("devices")
    assert (outcome.status, outcome.err) == (0, "")
    assert rows(outcome.out)["reference"][0] == "numpy"
    assert re.search("^opencl: .*pyopencl cannot be loaded.*pip install", outcome.out, re.MULTILINE)
