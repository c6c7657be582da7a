"""Loading a graph to look at its plan, and an independent check of that plan's memory."""

import itertools
from contextlib import asynccontextmanager

import numpy as np

import trinn
from tests.support import interpret
from trinn.actors.frames import Frame
from trinn.backends.tensor import host_buffer


@asynccontextmanager
async def loaded(graph, available, **options):
    async with trinn.open_runtime(backends=available) as runtime:
        yield await runtime.load(graph, **options)


def placed(model):
    """Each operation's op and backend, in plan order."""
    return [(each.op, actor.backend) for actor in model.explain().actors for each in actor.operations]


def ops_of(model):
    return [op for op, _ in placed(model)]


def reasons(model):
    return {each.op: each.reason for actor in model.explain().actors for each in actor.operations}


async def assert_right(model, graph, feeds):
    outputs = await model.run(feeds)
    for name, expected in interpret(graph, feeds).items():
        np.testing.assert_allclose(outputs[name], expected, rtol=1e-4, atol=1e-4, strict=True)


def convolution(x, outputs, size=1, seed=0):
    weights = np.random.default_rng(seed).normal(0, 0.3, (outputs, size, size, x.shape[-1]))
    return trinn.graph.relu(trinn.graph.conv(x, weights, padding=size // 2))


class Accesses:
    """Every read and write of one request's arena, with the order that the actors' wiring guarantees.

    It takes the tensors that kernels are really given, and shares nothing else with the planner.
    """

    def __init__(self, network, binding):
        plan = network.account.plan
        buffers = {segment: host_buffer(nbytes) for segment, nbytes in binding.arena_bytes.items()}
        self.arena_bytes = binding.nbytes
        self._frame = frame = Frame(binding, network.account.constants, buffers)
        self._arenas, self._views = set(buffers.values()), plan.views
        fed = [*(slot.value for slot in plan.inputs if slot.is_in_memory), *plan.worked_out]
        self.before = {"start": set()}
        self.touches = [("start", *touch) for touch in self._touches(fed, [])]
        last = {}
        for actor in network.actors:
            earlier = {last[other] for other in network.actors if actor in other.followers} | {"start"}
            for instruction in actor.operation.instructions:
                self.before[instruction] = earlier.union(*(self.before[each] for each in earlier))
                earlier, last[actor] = {instruction}, instruction
                if binding.outcomes[instruction.rule].has_work:
                    node = instruction.node
                    self.touches += [(instruction, *t) for t in self._touches(node.outputs, node.operands)]
                    self.touches.append(
                        (instruction, True, instruction, frame.tensors[instruction.tensors[-1]])
                    )
        self.before["end"] = set(self.before)
        self.touches += [
            ("end", *touch) for touch in self._touches([], [slot.value for slot in plan.outputs])
        ]
        self.touches = [touch for touch in self.touches if touch[3].buffer in self._arenas and touch[3].size]

    def _touches(self, written, read):
        for value, writes in [*((value, True) for value in written), *((value, False) for value in read)]:
            root = value
            while root in self._views:
                root = self._views[root].parent
            yield writes, root, self._frame.tensor(value)

    def assert_safe(self):
        """Whoever writes bytes must come wholly before or after each other tensor that uses them."""
        for one, other in itertools.permutations(self.touches, 2):
            (writer, writes, root, target), (user, _, other_root, tensor) = one, other
            if (
                not writes
                or target.buffer is not tensor.buffer
                or not np.shares_memory(target.array, tensor.array)
            ):
                continue
            if root is other_root:
                assert writer in self.before[user], "a tensor is used before, or while, it is written"
            elif user not in self.before[writer]:
                rewriters = [
                    t
                    for t in self.touches
                    if t[1] and t[2] is other_root and np.shares_memory(t[3].array, tensor.array)
                ]
                clashing = [t[0] for t in rewriters if np.shares_memory(t[3].array, target.array)]
                assert all(writer in self.before[each] for each in clashing), "live bytes are overwritten"

    def peak_live_bytes(self):
        """In a linear order."""
        moments = {who: len(earlier) for who, earlier in self.before.items()}
        lives = {}
        for who, _, root, tensor in self.touches:
            first, last, _ = lives.get(root, (moments[who], moments[who], 0))
            nbytes = self._frame.binding.type_of(root).nbytes if hasattr(root, "type") else tensor.size
            lives[root] = min(first, moments[who]), max(last, moments[who]), nbytes
        return max(
            sum(n for first, last, n in lives.values() if first <= now <= last) for now in moments.values()
        )


async def accesses(model, feeds):
    (network,) = model._compiled.networks
    given = [*(feeds[info.name] for info in model.inputs), *model._signature.variables.values()]
    (stage,), (positions,) = model._compiled.runner._stages, model._compiled.runner._routing.stage_inputs
    return Accesses(network, await stage.bind([given[position] for position in positions]))
