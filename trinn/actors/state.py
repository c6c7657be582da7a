"""What a caller keeps from one request to the next."""

from __future__ import annotations

from collections.abc import Awaitable, Collection, Sequence
from typing import Any

from trinn.actors.request import Ticket
from trinn.actors.stages import Data, Link, Runner, drop_all, retain_all


class State:
    """One caller's state. `links` has the position of each state input, and the output that feeds it.

    State stays on the device that computes it, if that device alone reads it. A step writes new tensors and
    leaves the old ones alone, so one that fails or is cancelled spoils nothing.
    """

    def __init__(self, runner: Runner, links: Collection[Link]) -> None:
        self._runner = runner
        self.current: dict[int, Data] = {}
        """The state by the position of its input, which is empty before the first step."""
        self._previous: dict[int, Data] = {}
        self.keep = runner.keeps(links)
        """The outputs that stay on a device."""

    def step(self, inputs: Sequence[Any], ticket: Ticket, variant: Runner | None) -> Awaitable[Sequence[Any]]:
        """Run the model, or a `variant` of it. The caller may `advance` to the outputs, then drops them."""
        if self.keep:
            return self._step_on_device(inputs, ticket, variant)
        self._previous = {}
        return (variant or self._runner).run(inputs, ticket)

    async def _step_on_device(
        self, inputs: Sequence[Any], ticket: Ticket, variant: Runner | None
    ) -> list[Any]:
        self._replace(self.current, {})  # so that its buffers can take this step's results
        retain_all(inputs)  # `clear` may come before the step has pinned them
        try:
            return await (variant or self._runner).run(inputs, ticket, () if variant else self.keep)
        finally:
            drop_all(inputs)

    def advance(self, state: dict[int, Data]) -> None:
        self._replace(state, self.current)

    def undo(self) -> None:
        """Go back to before the last `advance`. No step may have begun since."""
        self._replace(self._previous, {})

    def clear(self) -> None:
        self._replace({}, {})

    def _replace(self, current: dict[int, Data], previous: dict[int, Data]) -> None:
        if self.keep:
            retain_all([*current.values(), *previous.values()])
            drop_all([*self.current.values(), *self._previous.values()])
        self.current, self._previous = current, previous
