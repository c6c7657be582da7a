"""How errors reach users: as themselves, and in no cycle that would keep a request's memory."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, cast

import trio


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
