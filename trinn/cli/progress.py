"""Shows which kernel is being compiled, since a first run can otherwise look like a hang."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from trinn.api.explanation import printable

_NOTICE = "Compiling kernels for this machine. They are cached, so the next run starts sooner."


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
