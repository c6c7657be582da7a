import signal
import subprocess
import sys
from importlib.metadata import version

import pytest


def test_version(command):
    assert command("--version") == (0, f"trinn {version('trinn')}\n", "")


@pytest.mark.parametrize(
    ("words", "mention"), [((), "demo"), (("--help",), "demo"), (("run", "--help"), "[NAME=]FILE")]
)
def test_help(command, words, mention):
    outcome = command(*words)
    assert outcome.status == 0
    assert mention in outcome.out


def test_help_imports_no_compiler_or_parser():
    command = [sys.executable, "-X", "importtime", "-m", "trinn", "--help"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.split()[-1] for line in log.splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint({"matplotlib", "numba", "onnx", "pyopencl", "tflite"})


def test_even_a_bug_gets_one_line(command, monkeypatch):
    def open_runtime(**options):
        raise ExceptionGroup("wrapped", [RuntimeError("two\nlines")])

    monkeypatch.setattr("trinn.open_runtime", open_runtime)
    assert command("run", "double.onnx") == (1, "", "trinn: unexpected RuntimeError: two lines\n")


STUCK_COMPILER = """
import sys, threading, trio, trinn, trinn.cli

def compile_for_ever():
    print("compiling", flush=True)
    threading.Event().wait()

trinn.Runtime.load = lambda *args, **options: trio.to_thread.run_sync(compile_for_ever)
sys.exit(trinn.cli.main(["run", "double.onnx", "--backend", "reference"]))
"""


def test_ctrl_c_does_not_wait_for_a_compilation():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", STUCK_COMPILER], text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "compiling\n"
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60) == ("", "")
        finally:
            process.kill()
    assert process.returncode == 130
