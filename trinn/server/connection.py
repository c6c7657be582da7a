"""Hypercorn's connection on trio, with less work for each request. It overrides two private methods."""

from __future__ import annotations

import math

import trio
from hypercorn.events import Event, RawData, Updated
from hypercorn.trio.tcp_server import TCPServer


class Connection(TCPServer):
    _head, _is_idle = b"", True

    async def protocol_send(self, event: Event) -> None:
        """Send a head together with its body, and move one timer where Hypercorn would start a task."""
        if isinstance(event, RawData):
            if not self._head and event.data.startswith(b"HTTP/1.1 200 "):  # its body follows at once
                self._head = event.data
                return
            event, self._head = RawData(self._head + event.data), b""
            if not event.data:
                return
        elif isinstance(event, Updated):
            self._is_idle = event.idle
            if not self.context.terminated.is_set():
                self._timer.deadline = self._deadline()
                return
        await super().protocol_send(event)

    def _deadline(self) -> float:
        return trio.current_time() + self.config.keep_alive_timeout if self._is_idle else math.inf

    async def _idle_timeout(self) -> None:
        """Close the connection once it has been idle for too long, or is idle when the server stops."""
        while True:
            with trio.move_on_at(self._deadline()) as self._timer:
                await self.context.terminated.wait()
            if self._is_idle or self.context.terminated.is_set():
                break
        if self._is_idle:
            with trio.CancelScope(shield=True):
                await self._initiate_server_close()

    async def _read_data(self) -> None:
        """Hypercorn would keep the socket of a client that has left, until its keep-alive time is over."""
        await super()._read_data()
        await self.idle_task.stop()
        await self.stream.aclose()
