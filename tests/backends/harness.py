"""Runs one node on one backend, with guard bytes round every tensor, and with no actors."""

import select
import socket
from contextlib import contextmanager

import numpy as np

from trinn.backends.tensor import Buffer, Tensor, host_buffer
from trinn.graph.types import TensorType

POISON = 0xFF  # a NaN in every float type
GUARD = 4096


class Bench:
    def __init__(self, backend, doorbell):
        self.backend = backend
        self._doorbell = doorbell

    def execute(self, task):
        """Run a recorded task to its end, and raise its error."""
        token = self.backend.launch(task, [], report=True)
        while token not in self.backend.collect():
            assert select.select([self._doorbell], [], [], 300)[0], "the doorbell never rang"
            self._doorbell.recv(4096)
        if token.error is not None:
            raise token.error

    def run(self, node, feeds, *, gaps=False):
        """The outputs of `node`, whose inputs are constants or placeholders named in `feeds`.

        With `gaps`, the first input and output are parts of wider tensors wherever the kernel allows it.
        """
        assert self.backend.supports(node) is True, self.backend.supports(node)
        kernel = self.backend.prepare(node)
        inputs = []
        for position, value in enumerate(node.inputs):
            array = value.type.value if value.is_constant else np.asarray(feeds[value.name])
            if position in node.op.parameters:
                inputs.append(Tensor(TensorType.of(array)))
            else:
                contents = kernel.packed.get(position, array)
                part = gaps and position == 0 and kernel.reads_gaps and not value.is_constant
                inputs.append(self._guarded(TensorType(array.dtype, array.shape), contents, part))
        input_types = [tensor.type for tensor in inputs]
        output_types = node.op.infer(input_types)
        outputs = [
            self._guarded(tensor, None, gaps and kernel.writes_gaps and not position)
            for position, tensor in enumerate(output_types)
        ]
        if any(tensor.size for tensor in outputs):
            nbytes = kernel.workspace(input_types, output_types)
            workspace = self._guarded(TensorType(np.dtype(np.uint8), (nbytes,)))
            task = self.backend.record([kernel.bind(inputs, outputs, workspace)])
            self.execute(task)
            self.execute(task)  # a step may not rely on what its first run leaves behind
            self._read(workspace)
        return [self._read(tensor) for tensor in outputs]

    def _guarded(self, tensor_type, contents=None, part=False):
        offset, gap, nbytes = GUARD, 0, (tensor_type if contents is None else contents).nbytes
        if part and tensor_type.dims and nbytes:
            step = max(self.backend.config.subtensor_alignment // tensor_type.dtype.itemsize, 1)
            width = tensor_type.dims[-1]
            offset, gap = GUARD + step * tensor_type.dtype.itemsize, -width % step + 3 * step
            nbytes = nbytes // width * (width + gap)
        raw = np.full(nbytes + 2 * GUARD, POISON, np.uint8)
        if contents is not None:
            Tensor(TensorType.of(contents), Buffer(raw, raw.size), offset, gap).array[...] = contents
        return Tensor(tensor_type, self.backend.store(raw), offset, gap)

    def _read(self, tensor):
        whole = Tensor(TensorType(np.dtype(np.uint8), (tensor.buffer.nbytes,)), tensor.buffer)
        if not self.backend.config.host_memory:
            source, whole = whole, Tensor(whole.type, host_buffer(whole.size))
            self.execute(self.backend.record([self.backend.download(source, whole)]))
        view = Tensor(tensor.type, whole.buffer, tensor.offset, tensor.gap).array
        result = view.copy()
        view.view(f"i{view.itemsize}")[...] = -1
        assert (whole.array == POISON).all(), "a kernel wrote outside its tensor"
        return result


@contextmanager
def opened(backend):
    listener, doorbell = socket.socketpair()
    with listener, doorbell:
        doorbell.setblocking(False)
        backend.open(doorbell)
        try:
            yield Bench(backend, listener)
        finally:
            backend.close()
