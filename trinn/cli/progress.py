"""Shows what is being compiled or timed, since a long wait can otherwise look like a hang."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from trinn.api.explanation import printable

_NOTICE = "Preparing kernels for this machine. The results are cached, so the next run starts sooner."


class _Display(logging.Handler):
    """A spinner on a terminal and plain lines elsewhere. Neither appears until something is compiled."""

    def __init__(self, console: Console) -> None:
        super().__init__(logging.INFO)
        self._console = console
        self._spinner = console.status("")
        self._count = 0

    def emit(self, record: logging.LogRecord) -> None:
        if self._count == 0:
            self._console.out(_NOTICE)
        self._count += 1
        line = f"{self._count}: {printable(record.getMessage())}"
        if self._console.is_interactive:
            self._spinner.update(Text(line))
            self._spinner.start()
        else:
            self._console.out(line)

    def close(self) -> None:
        self._spinner.stop()
        super().close()


@contextmanager
def compilation_progress() -> Iterator[None]:
    """Print nothing else inside this block: the spinner owns the terminal's last line."""
    logger = logging.getLogger("trinn.compile")
    display, level = _Display(Console(stderr=True, highlight=False)), logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(display)
    try:
        yield
    finally:
        logger.removeHandler(display)
        logger.setLevel(level)
        display.close()


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[str], None]]:
    """Gives a function to call as each step begins. Only that redraws, so no thread disturbs a timing."""
    console, done = Console(stderr=True, highlight=False), count()
    if not console.is_interactive:
        yield lambda step: console.out(f"{next(done) + 1}/{total}: {printable(step)}")
        return
    label = TextColumn("{task.description}", markup=False)
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), label
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
        task = bar.add_task("", total=total)
        yield lambda step: bar.update(task, completed=next(done), description=printable(step), refresh=True)
