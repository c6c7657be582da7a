"""What closing does to the calls that are in progress."""

import pytest
import trio

import trinn
from trinn.actors.request import Ticket
from trinn.api.scopes import Lifetime


async def test_closing_ends_a_call_that_still_waits():
    lifetime = Lifetime("it")
    with pytest.raises(trinn.ClosedError, match="it is closed"), lifetime.call():
        lifetime.close()
        await trio.sleep_forever()


async def on_the_ticket(ticket):
    while True:
        await ticket.wait()


async def on_something_else(ticket):
    with ticket.interruptible(), ticket.interruptible():
        await trio.sleep_forever()


@pytest.mark.parametrize("wait", [on_the_ticket, on_something_else])
@pytest.mark.parametrize("delay", [None, 1])
@pytest.mark.parametrize("caller_cancels", [False, True])
async def test_closing_ends_a_tickets_wait(autojump_clock, nursery, wait, delay, caller_cancels):
    outer, ticket, scope = Lifetime("it"), Ticket(0, 0), trio.CancelScope()
    Lifetime("its part", inside=outer).enter(ticket)

    async def close():
        if delay:
            await trio.sleep(delay)
        outer.close()
        if caller_cancels:
            scope.cancel()

    nursery.start_soon(close) if delay else await close()
    with scope, pytest.raises(trinn.ClosedError):
        await wait(ticket)
    assert scope.cancelled_caught == caller_cancels


async def test_a_function_that_the_closing_runtime_waits_for_keeps_its_result():
    results, started = [], trio.Event()

    def work():
        trio.from_thread.run_sync(started.set)
        while not runtime._lifetime.closed:
            trio.from_thread.run_sync(int)
        return "done"

    async def call():
        results.append(await runtime.run_sync(work))

    async with trio.open_nursery() as nursery, trinn.open_runtime(backends=["reference"]) as runtime:
        nursery.start_soon(call)
        await started.wait()
    assert results == ["done"]
