"""How errors reach users: naming their culprit, in no needless group, and in no cycle that keeps memory."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, cast

import trio

from trinn.errors import Error, KernelError, MemoryLimitError, restated
from trinn.graph.ir import Node


def blame(error: Exception, culprit: Node | str) -> Error:
    """Restate `error` as one of trinn's, naming the node or device that it came from."""
    if isinstance(error, Error):
        return restated(error, culprit)
    kind = MemoryLimitError if isinstance(error, MemoryError) else KernelError
    blamed = kind(f"{culprit}: {type(error).__name__}: {error}")
    blamed.__cause__ = error
    return blamed


def take_error(holder: Any) -> Exception:
    """Detach `holder.error`, to raise it.

    Its traceback will refer to the holder, and that cycle would keep a failed request's memory and its model
    until the garbage collector came.
    """
    error, holder.error = holder.error, None
    return cast("Exception", error)


@asynccontextmanager
async def open_plain_nursery() -> AsyncIterator[trio.Nursery]:
    """A nursery from which a single error arrives as itself, not inside an `ExceptionGroup`."""
    try:
        async with trio.open_nursery(strict_exception_groups=True) as nursery:
            yield nursery
        return
    except BaseExceptionGroup as group:
        # Dropping a `Cancelled` loses nothing: the next checkpoint raises it again.
        errors = [each for each in group.exceptions if not isinstance(each, trio.Cancelled)]
        if len(errors) > 1:
            raise
        error = (errors or group.exceptions)[0]
    # Raising must not put the group into the error's context, nor lose the context that it had.
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
        del error, errors, context
