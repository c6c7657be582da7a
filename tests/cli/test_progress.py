from trinn.backends.caching import progress
from trinn.cli.progress import compilation_progress, progress_bar

HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"


def compile_two_kernels(capsys):
    with compilation_progress():
        progress.info("compiling cpu kernel %s", "gemm")
        progress.info("compiling cpu kernel [bold]")
    progress.info("compiling too late to be shown")
    out, err = capsys.readouterr()
    assert out == ""
    return err


def test_a_log_gets_plain_lines(capsys):
    lines = compile_two_kernels(capsys).splitlines()
    assert lines[1:] == ["1: compiling cpu kernel gemm", "2: compiling cpu kernel [bold]"]


def test_a_terminal_gets_a_spinner_and_its_cursor_back(capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    err = compile_two_kernels(capsys)
    assert err.index(HIDE_CURSOR) < err.index("2: compiling cpu kernel [bold]") < err.index(SHOW_CURSOR)


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with progress_bar(2) as begin:
        begin("first")
        begin("[bold]second")
    out, err = capsys.readouterr()
    assert out == ""
    assert err.index("first") < err.index("1/2") < err.index("[bold]second") < err.index(SHOW_CURSOR)


def test_nothing_shows_when_nothing_is_compiled(capsys):
    with compilation_progress():
        pass
    assert capsys.readouterr() == ("", "")
