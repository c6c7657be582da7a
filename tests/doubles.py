"""Backends that a test can steer, and the small graphs that tests of the runtime share."""

import dataclasses
import random

import numpy as np
import trio
import trio.testing

from trinn import graph as g
from trinn.backends.doorbell import ring
from trinn.backends.interface import Backend, Config, Kernel, Span, Token
from trinn.backends.reference import evaluate
from trinn.graph.ir import Source, attributed_to

POISON = 0xFF  # a NaN in every float type


def named(name, operator="Op"):
    return attributed_to(Source(operator, name))


def dense(x, name, seed=0, width=None):
    """A matrix product that no pass merges with its neighbours."""
    weights = np.random.default_rng(seed).normal(0, 0.4, (x.shape[-1], width or x.shape[-1]))
    with named(name, "MatMul"):
        return g.matmul(x, weights)


def chain(length, name="chain", shape=(1, 4)):
    x = y = g.placeholder("x", np.float32, shape)
    for index in range(length):
        y = dense(y, f"{name}{index}", index)
    return g.Graph([x], {"y": y}, name=name)


def fork():
    """Two branches of two operations each, which meet in "join"."""
    x = g.placeholder("x", np.float32, [1, 4])
    left, right = dense(dense(x, "left0", 0), "left1", 1), dense(dense(x, "right0", 2), "right1", 3)
    with named("join", "MatMul"):
        return g.Graph([x], {"y": g.matmul(g.reshape(left, [4, 1]), right)}, name="fork")


def sample(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape or (1, 4)).astype(np.float32)


def poison(tensor):
    tensor.array.view(f"i{tensor.dtype.itemsize}")[...] = -1


@dataclasses.dataclass(eq=False)
class Step:
    name: str
    inputs: list
    outputs: list
    compute: object

    def run(self):
        for tensor in self.outputs:  # so an output that overlaps an input spoils the answer
            poison(tensor)
        for tensor, result in zip(self.outputs, self.compute([t.array for t in self.inputs]), strict=True):
            tensor.array[...] = result


class StepKernel(Kernel):
    def __init__(self, node, gaps):
        self.op, self.name = node.op, node.sources[0].name if node.sources else node.op.name
        self.reads_gaps = self.writes_gaps = gaps

    def bind(self, inputs, outputs, workspace):
        return Step(self.name, inputs, outputs, lambda arrays: evaluate(self.op, arrays))


@dataclasses.dataclass(eq=False)
class Job(Token):
    steps: tuple = ()
    after: tuple = ()
    cancelled: bool = False

    @property
    def name(self):
        return self.steps[0].name if self.steps else ""


class Puppet(Backend):
    """Computes as the reference does, but ends a task only when the test says so."""

    def __init__(self, id="puppet", *, refuses=(), gaps=True, **config):
        self.id, self.refuses, self.gaps = id, refuses, gaps
        self.config = Config(**{"device": "puppet", "subtensor_alignment": 1, "can_copy": True} | config)
        self.jobs, self.ran, self.buffers = [], [], set()
        self._ended = []

    def open(self, doorbell):
        self._doorbell = doorbell

    def close(self):
        self.jobs.clear()

    def supports(self, node):
        return f"no {node.op.name} here" if node.op.name.startswith(tuple(self.refuses)) else True

    def prepare(self, node):
        return StepKernel(node, self.gaps)

    def allocate(self, nbytes):
        if nbytes > (self.config.largest_buffer or nbytes):
            raise MemoryError
        buffer = super().allocate(nbytes)
        buffer.handle[:] = POISON
        self.buffers.add(buffer)
        return buffer

    def store(self, array):
        self.buffers.add(buffer := super().store(array))
        return buffer

    def free(self, buffer):
        in_use = {t.buffer for job in self.jobs for step in job.steps for t in (*step.inputs, *step.outputs)}
        assert buffer not in in_use, "memory was freed before the device had finished with it"
        self.buffers.remove(buffer)
        buffer.handle[:] = POISON

    def upload(self, source, target):
        assert target.buffer in self.buffers and source.buffer not in self.buffers
        return Step("Upload", [source], [target], list)

    def download(self, source, target):
        assert source.buffer in self.buffers and target.buffer not in self.buffers
        return Step("Download", [source], [target], list)

    def copy(self, source, target):
        assert {source.buffer, target.buffer} <= self.buffers
        return Step("Copy", [source], [target], list)

    def launch(self, task, after, *, report):
        self.jobs.append(job := Job(steps=task, after=tuple(after)))
        return job

    def cancel(self, token):
        token.cancelled = True

    def collect(self):
        ended, self._ended = self._ended, []
        return ended

    @property
    def launched(self):
        return [job.name for job in self.jobs]

    @property
    def ready(self):
        return [job for job in self.jobs if not any(token in self.jobs for token in job.after)]

    def end(self, job, error=None):
        self.jobs.remove(job)
        for position, step in enumerate(() if job.cancelled else job.steps):
            try:
                if error is not None:
                    raise error
                step.run()
            except Exception as raised:
                job.error, job.failed_step = raised, position
                break
            self.ran.append(step.name)
            job.spans.append(Span(position, 0, 0.0, 0.0))
        self._ended.append(job)
        self.ring_for(job)

    def ring_for(self, job):
        ring(self._doorbell)

    async def step(self, name=None, error=None):
        """End the first ready task, or the first of that name, and let the actors react."""
        await settle()
        self.end(next(job for job in self.ready if name in (None, job.name)), error)
        await settle()

    async def drain(self):
        await settle()
        while self.jobs:
            await self.step()


class Eager(Puppet):
    """Ends each task as it is launched."""

    def launch(self, task, after, *, report):
        self.end(job := super().launch(task, after, report=report))
        return job


async def settle():
    await trio.testing.wait_all_tasks_blocked()


async def shuffle(puppets, seed):
    """End the puppets' tasks in a random order that their tokens allow. A task that could have started
    spoils its first output at once, as a real one may, so a plan that shares bytes too early fails."""
    choices = random.Random(seed)
    while True:
        await settle()
        ready = [(puppet, job) for puppet in puppets for job in puppet.ready]
        for _, job in ready:
            for tensor in job.steps[0].outputs if job.steps and not job.cancelled else ():
                poison(tensor)
        if ready:
            puppet, job = choices.choice(ready)
            puppet.end(job)
        else:
            await trio.sleep(0.0005)  # something is in a thread


class Call:
    """`function(*args)` in a task of its own, to be looked at and cancelled."""

    def __init__(self, nursery, function, *args, **options):
        self.result = self.error = None
        self.done, self.scope = False, trio.CancelScope()
        nursery.start_soon(self._run, function, args, options)

    async def _run(self, function, args, options):
        with self.scope:
            try:
                self.result = await function(*args, **options)
            except Exception as error:
                self.error = error
        self.done = True
