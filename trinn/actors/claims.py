"""A paged cache can be computed again, so it gives way to what cannot fit beside it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from trinn.actors.ledger import Account, Ledger
from trinn.actors.request import Ticket

T = TypeVar("T")


class StepTicket(Ticket):
    """A step of generation makes no claim, since the cache that is in its way may be its own."""


class Claims:
    """A claim is for the room of all caches. A generator yields to one that ranks above all its sequences.

    Rank is by priority and then by age. So whoever is first can always go on, and nobody starves.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._tickets: dict[object, Ticket] = {}
        self.changed = trio.lowlevel.ParkingLot()
        """The tasks that wait for a cache to be freed, or for a claim to end."""
        self.watchers: set[Callable[[Ticket], None]] = set()
        """The functions that are told of every new claim."""

    def add(self, claimant: object, ticket: Ticket) -> None:
        self._tickets[claimant] = ticket
        for watcher in self.watchers:
            watcher(ticket)

    def discard(self, claimant: object) -> None:
        self._tickets.pop(claimant, None)
        self.changed.unpark_all()

    def must_wait(self, claimant: object, ticket: Ticket, own: Account | None = None) -> bool:
        """Whether a claim ranks above this ticket, or the claimant has one that other caches still block."""
        if claimant in self._tickets and self._ledger.caches.keys() - {own}:
            return True
        return any(other < ticket for other in self._tickets.values())

    async def retry(self, ticket: Ticket, attempt: Callable[[], Awaitable[T]]) -> T:
        """Make a refused attempt again, once the caches have gone."""
        self.add(claimant := object(), ticket)
        try:
            with ticket.interruptible():
                while self._ledger.caches:
                    await self.changed.park()
            return await attempt()
        finally:
            self.discard(claimant)
