"""Writes the launches that a planner gives as a template: packs their arguments, for a driver to pass."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from trinn.backends.gpu.commands import CommandTemplate, Extent
from trinn.backends.gpu.driver import Driver
from trinn.backends.gpu.forking import keep_after_fork
from trinn.backends.gpu.launches import ABSENT, Argument, Check, Launch, SharedWith, Struct
from trinn.backends.gpu.programs import Programs
from trinn.backends.gpu.reports import Reports
from trinn.backends.linking import BUFFER, OFFSET, OTHER_BUFFER, WORD
from trinn.backends.tensor import Buffer, Tensor

_INT, _WORD = struct.Struct("i"), struct.Struct("q")

_Handle: TypeAlias = int | tuple[int, int, int]
"""A buffer's address, or the kind, the slot and the addend of the relocation that will give it."""


class LaunchTemplate(CommandTemplate):
    """The launches of one node, planned on slots."""

    def __init__(
        self, launches: Sequence[Launch], driver: Driver, programs: Programs, reports: Reports
    ) -> None:
        super().__init__()
        self._driver, self._reports = driver, reports
        for source, entry, groups, arguments in launches:
            parameters: list[Extent] = []
            for argument in arguments:
                parameters += self._add_argument(argument)
            kernel = programs.entry(source, entry).address
            driver.write_launch(self, kernel, groups, source.threads, parameters)

    def _add_argument(self, argument: Argument | Struct) -> list[Extent]:
        """Write an argument in whole words, and say where each of the kernel's parameters for it lies."""
        data, start = self.data, len(self.data) * WORD
        values, buffers = self._pack(argument.fields if isinstance(argument, Struct) else [argument], start)
        data.frombytes(values + bytes(-len(values) % WORD))
        end = len(data) * WORD
        for buffer in buffers:
            if isinstance(buffer, tuple):
                self.data_relocations.append((len(data), *buffer))
                buffer = 0
            data.append(buffer)
        extents = [(place, WORD) for place in range(end, len(data) * WORD, WORD)]
        if isinstance(argument, Struct):
            return [(start, end - start), *extents]
        return [*extents, (start, len(values))] if values else extents

    def _pack(self, fields: Sequence[Argument], start: int) -> tuple[bytearray, list[_Handle]]:
        """Pack fields as C lays out a struct that will lie at `start` in the data, and list their buffers."""
        values = bytearray()
        buffers: list[_Handle] = []
        for field in fields:
            if isinstance(field, (int, bytes)):
                if len(values) % _INT.size:
                    values += bytes(-len(values) % _INT.size)
                values += field if isinstance(field, bytes) else _INT.pack(field)
            elif isinstance(field, (Tensor, SharedWith)):
                tensor, result = (field, ABSENT) if isinstance(field, Tensor) else field
                values += bytes(-len(values) % WORD) + _WORD.pack(tensor.offset)
                if tensor.buffer is None:
                    buffers.append(0)
                elif isinstance(slot := tensor.buffer.handle, int):
                    word, other = (start + len(values)) // WORD - 1, result.buffer and result.buffer.handle
                    self.data_relocations.append((word, OFFSET, slot, tensor.offset))
                    buffers.append((OTHER_BUFFER, slot, other) if type(other) is int else (BUFFER, slot, 0))
                else:  # the buffer was made for this template
                    buffers.append(self._retain(tensor.buffer))
            elif isinstance(field, Check):
                values += bytes(-len(values) % _INT.size + _INT.size)
                if field.message:
                    self.checks.append((start + len(values) - _INT.size, field.message))
                buffers.append(self._reports.buffer.address if field.message or field.counts_arrivals else 0)
            elif isinstance(field, np.generic):
                values += bytes(-len(values) % field.itemsize) + field.tobytes()
            else:
                buffers.append(self._retain(self._driver.allocate(field.nbytes, np.ascontiguousarray(field))))
        return values, buffers

    def _retain(self, buffer: Buffer) -> int:
        self.retained.append(buffer)
        keep_after_fork(self)
        return buffer.address
