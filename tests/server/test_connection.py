"""The connection's timer and its merged writes, on Hypercorn itself."""

import socket
from functools import partial

import hypercorn.trio.run
import pytest
import trio
import trio.testing

from trinn.server.connection import Connection

KEEP_ALIVE = 75


async def slowly(scope, receive, send):
    """Answer after as many seconds as the path says."""
    if scope["type"] == "lifespan":
        for _ in "startup", "shutdown":
            await send({"type": (await receive())["type"] + ".complete"})
    else:
        await trio.sleep(int(scope["path"][1:]))
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]})
        await send({"type": "http.response.body", "body": b"ok"})


@pytest.fixture
async def served(nursery, monkeypatch, mock_clock):
    """A client's stream, and the event that stops the server."""
    mock_clock.autojump_threshold = 0.2
    monkeypatch.setattr(hypercorn.trio.run, "TCPServer", Connection)
    listener, stopping = socket.create_server(("127.0.0.1", 0)), trio.Event()
    port = listener.getsockname()[1]
    config = hypercorn.Config.from_mapping(
        bind=f"fd://{listener.detach()}", keep_alive_timeout=KEEP_ALIVE, graceful_timeout=30, loglevel="ERROR"
    )
    await nursery.start(partial(hypercorn.trio.serve, slowly, config, shutdown_trigger=stopping.wait))
    async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
        yield stream, stopping
    stopping.set()
    await trio.testing.wait_all_tasks_blocked()


async def ask(stream, seconds):
    await stream.send_all(b"GET /%d HTTP/1.1\r\nHost: localhost\r\n\r\n" % seconds)


async def test_only_idle_time_counts_against_a_connection(mock_clock, served):
    stream, _ = served
    for seconds in 0, 3 * KEEP_ALIVE:
        await trio.sleep(KEEP_ALIVE - 1)
        await ask(stream, seconds)
        assert (await stream.receive_some()).endswith(b"\r\n\r\nok")
    answered = trio.current_time()
    assert await stream.receive_some() == b""
    assert trio.current_time() - answered == pytest.approx(KEEP_ALIVE)


@pytest.mark.parametrize("seconds", [0, 10], ids=["idle", "busy"])
async def test_stopping_closes_a_connection_once_it_has_its_answer(mock_clock, served, seconds):
    stream, stopping = served
    began = trio.current_time()
    await ask(stream, seconds)
    await trio.sleep(1)
    stopping.set()
    assert b"".join([chunk async for chunk in stream]).endswith(b"\r\n\r\nok")
    assert trio.current_time() - began == pytest.approx(max(seconds, 1))
