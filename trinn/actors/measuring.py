"""Times single operations through the device actors, for `placement="measured"`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import trio

from trinn.actors.device import DeviceActor
from trinn.actors.frames import Frame
from trinn.actors.leases import Lease
from trinn.actors.network import Network
from trinn.actors.plan_runner import PlanRunner
from trinn.actors.request import Ticket
from trinn.actors.system import ActorSystem
from trinn.actors.threads import in_thread
from trinn.backends.caching import progress
from trinn.backends.interface import Backend
from trinn.compiler.costs import estimate
from trinn.compiler.heft import Costs
from trinn.compiler.placement import Placement
from trinn.compiler.plan import Plan
from trinn.compiler.planning import plan_stage
from trinn.compiler.profile import Profile, Timing, key_of
from trinn.compiler.samples import sample_of
from trinn.compiler.stages import Stage
from trinn.compiler.transfers import Located
from trinn.errors import KernelError, MemoryLimitError
from trinn.graph.ir import Node, Value

TRIES = 3
ENOUGH_SECONDS, MOST_REPEATS = 1e-3, 32
"""A short step is repeated within one task, so that waking the device does not drown it."""


async def measure(
    system: ActorSystem, candidates: Mapping[Node, Sequence[Placement]], backends: Sequence[Backend]
) -> Costs:
    """Time each node on each backend that may run it, unless the profile on disk has that timing."""
    used = {place.backend for places in candidates.values() for place in places}
    profiles = {backend: await in_thread(Profile, backend) for backend in used}
    costs: dict[Node, dict[Backend, Timing]] = {node: {} for node in candidates}
    changed = set()
    for node, places in candidates.items():
        sample = sample_of(node)
        await trio.lowlevel.checkpoint()
        for backend, _ in places:
            if sample is None or backend.supports(sample) is not True:
                costs[node][backend] = _guess(node, backend)
                continue
            timings, key = profiles[backend].timings, key_of(sample)
            if key not in timings:
                progress.info("timing %s on %s", node.op.name, backend.id)
                with suppress(KernelError, MemoryLimitError):  # the guessed sizes may be too large
                    timings[key] = await _time_alone(system, sample, backend, backends)
                    changed.add(profiles[backend])
            costs[node][backend] = timings.get(key) or _guess(node, backend)
    for profile in changed:
        await in_thread(profile.save)
    return costs


def _guess(node: Node, backend: Backend) -> Timing:
    config = backend.config
    seconds = estimate(node.op, node.input_types, [value.type for value in node.outputs], config)
    copy = 0.0 if config.host_memory else config.overhead
    return Timing(seconds, (copy,) * len(node.inputs), (copy,) * len(node.outputs), config.overhead)


async def _time_alone(
    system: ActorSystem, sample: Node, backend: Backend, backends: Sequence[Backend]
) -> Timing:
    """Compile `sample` as a model of its own, whose plan then has the very copies that it would need."""
    inputs = [value for value in sample.inputs if not value.is_constant]
    stage = Stage([sample], inputs, list(sample.outputs))
    placed = {sample: Placement(backend, "timed")}
    located = await in_thread(Located, stage, placed, backends)
    plan = await in_thread(partial(plan_stage, located, join=False, chain=True))
    for slot in (*plan.inputs, *plan.outputs):  # the steps run again after the request, whose arrays are gone
        slot.takes_arrays = False
    arrays = [np.zeros(value.type.sizes, value.dtype) for value in inputs]
    network = await Network.start(system, "profile", plan)
    try:
        ticket, runner = Ticket(next(system.request_numbers), 0), PlanRunner(network)
        await runner.run(arrays, ticket)
        lease = system.manager.lease(network.account, await runner.bind(arrays), ticket)
        try:
            seconds, handover = await _time_operations(network, lease.frame_in(await lease.granted()), lease)
        finally:
            lease.drop()
    finally:
        network.stop()
    return _attribute(plan, sample, inputs, seconds, handover.get(backend, 0.0))


async def _time_operations(
    network: Network, frame: Frame, lease: Lease
) -> tuple[list[float], dict[Backend, float]]:
    """Time each operation, and an empty task on each backend."""
    seconds, handover = [], {}

    async def least(device: DeviceActor, steps: list[Any], tries: int = TRIES) -> float:
        perform = partial(device.perform, network.model, "Profile", steps, lease, lease.ticket)
        return min([await perform() for _ in range(tries)])

    for actor in network.actors:
        device, steps = actor.device, frame.recordings[actor.operation].steps
        empty = handover[device.backend] = await least(device, [])
        once = await least(device, steps, 1) - empty
        repeats = max(1, min(int(ENOUGH_SECONDS / max(once, 1e-9)), MOST_REPEATS))
        seconds.append(max(await least(device, steps * repeats) - empty, 0) / repeats)
    return seconds, handover


def _attribute(
    plan: Plan, sample: Node, inputs: list[Value], seconds: list[float], handover: float
) -> Timing:
    """Sum up a plan's times. Each copy and permute counts for the input or the output that it moves."""
    compute, bring, send = 0.0, dict.fromkeys(sample.inputs, 0.0), [0.0] * len(sample.outputs)
    for operation, time in zip(plan.operations, seconds, strict=True):
        node = operation.instructions[0].node
        if node.op is sample.op:
            compute = time
            continue
        moved = node.inputs[0]
        while moved.producer is not None and moved.producer.op is not sample.op:
            moved = moved.producer.inputs[0]
        if moved.producer is None:
            bring[inputs[[slot.value for slot in plan.inputs].index(moved)]] += time
        else:
            send[moved.producer.outputs.index(moved)] += time
    return Timing(compute, tuple(bring[value] for value in sample.inputs), tuple(send), handover)
