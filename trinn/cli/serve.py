"""`trinn serve`: the server, on Hypercorn."""

import gc
import signal
import socket
import sys
from functools import partial
from typing import Annotated, Any

import trio
import typer

import trinn
from trinn.cli import options, terminal
from trinn.cli.progress import compilation_progress
from trinn.cli.session import with_runtime

GRACE_SECONDS = 600
"""How long the requests in flight may take after a signal to stop. A second signal ends them at once."""

STALL_SECONDS = 60
"""A client that takes none of its answer for this long is dropped, since it holds one of the places."""


def serve(
    models: Annotated[
        list[str], typer.Argument(metavar="NAME=MODEL...", help="A file, a folder or hf://...")
    ],
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8000,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Accept it as Host and Origin. Repeatable.")
    ] = None,
    state: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME/INPUT=OUTPUT", help="In a sequence, feed that output back. Repeatable."),
    ] = None,
    max_requests: Annotated[int, typer.Option(min=1, metavar="N", help="More at once get 429.")] = 128,
    max_sequences: Annotated[int, typer.Option(min=0, metavar="N", help="How many may be open.")] = 1024,
    max_body: Annotated[int, typer.Option(min=1, metavar="BYTES", help="Also once decompressed.")] = 64 << 20,
    backends: options.Backends = None,
    threads: options.Threads = None,
) -> None:
    """Serve models over the Open Inference Protocol, and OpenAI's.

    If TRINN_API_KEY is set, requests must bear it. SIGTERM or Ctrl-C finishes what is in flight.
    """
    sources, feedback = _pairs(models, "NAME=MODEL"), dict[str, dict[str, str]]()
    for key, output in _pairs(state or [], "NAME/INPUT=OUTPUT").items():
        name, _, fed = key.partition("/")
        if not fed:
            raise typer.BadParameter(f'"{key}={output}" must be like NAME/INPUT=OUTPUT')
        feedback.setdefault(name, {})[fed] = output

    async def run(runtime: trinn.Runtime) -> None:
        from trinn.server import load_app

        limits = {"max_requests": max_requests, "max_sequences": max_sequences, "max_body": max_body}
        own = [] if host in ("127.0.0.1", "localhost") else [host]
        try:
            with compilation_progress():
                app = await load_app(
                    runtime, sources, state=feedback, allowed_hosts=[*own, *(allow_host or ())], **limits
                )
        except ValueError as error:
            raise typer.BadParameter(str(error)) from error
        gc.freeze()  # or each full collection would stall every client while it walks the models
        await _listen(app, listener)

    with _bound(host, port) as listener:
        with_runtime(run, backends, threads)


def _pairs(texts: list[str], form: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        key, _, value = text.partition("=")
        if not key or not value or key in pairs:
            raise typer.BadParameter(f'"{text}" must be like {form}, with a name of its own')
        pairs[key] = value
    return pairs


def _bound(host: str, port: int) -> socket.socket:
    """A socket that does not listen yet. So a wrong address shows before any model is loaded."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    if sys.platform == "linux":  # Hypercorn's writes have no deadline, and cannot be cancelled
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * STALL_SECONDS)
    if sys.platform != "win32":  # there it would share a port that is taken
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise OSError(f"cannot listen on port {port} of {host}: {error.strerror}") from None
    return listener


async def _listen(app: Any, listener: socket.socket) -> None:
    import hypercorn.trio.run

    from trinn.server.connection import Connection

    vars(hypercorn.trio.run)["TCPServer"] = Connection
    config = hypercorn.Config.from_mapping(
        bind=f"fd://{listener.detach()}",
        backlog=1024,
        keep_alive_timeout=75,
        graceful_timeout=GRACE_SECONDS,
        loglevel="WARNING",
    )
    stopping = trio.Event()
    run = partial(hypercorn.trio.serve, app, config, shutdown_trigger=stopping.wait)
    async with trio.open_nursery() as nursery:
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            terminal.say(*(f"Serving on {each}" for each in await nursery.start(run)))
            await anext(signals)
        stopping.set()  # and the next signal ends the process, as it does any other command
