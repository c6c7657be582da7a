"""The actors, not a loop over the plan, decide what runs when."""

import numpy as np
import pytest
import trio

import trinn
from tests.doubles import Call, Eager, Puppet, chain, fork, sample, settle
from tests.support import interpret

SLOW = {"overhead": 5e-3}
"""With operations this long, a device's window holds just two for each lane."""


@pytest.mark.parametrize(("stalled", "sibling"), [("left", "right"), ("right", "left")])
async def test_stalling_one_branch_leaves_its_sibling_firing(nursery, stalled, sibling):
    device = Puppet(lanes=2)
    async with trinn.open_runtime(backends=[device]) as runtime:
        model = await runtime.load(fork(), granularity="op")
        call = Call(nursery, model.run, sample())
        await device.step(f"{sibling}0")
        await device.step(f"{sibling}1")
        assert device.ran == [f"{sibling}0", f"{sibling}1"]
        assert [job.name for job in device.ready] == [f"{stalled}0"]
        await device.drain()
        np.testing.assert_allclose(call.result["y"], interpret(fork(), {"x": sample()})["y"], rtol=1e-5)


async def test_branches_overlap_on_two_backends(nursery):
    one, other = Puppet("one"), Puppet("other")
    async with trinn.open_runtime(backends=[one, other]) as runtime:
        model = await runtime.load(fork(), pins={"right0": "other", "right1": "other"})
        call = Call(nursery, model.run, sample())
        await settle()
        assert (one.launched, other.launched) == (["left0"], ["right0"])
        await one.step()
        assert one.launched == []  # the join needs finished data from the other device, not a token
        await other.step()
        await one.step("join")
        assert call.done


async def test_a_follower_is_queued_behind_its_producer_before_that_ends(nursery):
    device = Puppet()
    async with trinn.open_runtime(backends=[device]) as runtime:
        model = await runtime.load(chain(3), granularity="op")
        Call(nursery, model.run, sample())
        await settle()
        assert device.launched == ["chain0", "chain1", "chain2"]
        assert [job.name for job in device.ready] == ["chain0"]


async def test_the_window_is_bounded(nursery):
    device = Puppet(**SLOW)
    async with trinn.open_runtime(backends=[device]) as runtime:
        model = await runtime.load(chain(8))
        Call(nursery, model.run, sample())
        await settle()
        assert device.launched == ["chain0", "chain1"]
        assert runtime.statistics().backends["puppet"].tasks_waiting == 1


@pytest.mark.parametrize("executor", ["parallel", "dataflow", "linear"])
@pytest.mark.parametrize(("priority", "winner"), [(0, "early"), (1, "late")])
async def test_a_later_request_overtakes_only_with_a_higher_priority(nursery, executor, priority, winner):
    device = Puppet(**SLOW)
    async with trinn.open_runtime(backends=[device]) as runtime:
        model = await runtime.load(chain(8), executor=executor)
        calls = {"early": Call(nursery, model.run, sample())}
        await device.step()
        calls["late"] = Call(nursery, model.run, sample(), priority=priority)
        while not any(call.done for call in calls.values()):
            await device.step()
        assert [name for name, call in calls.items() if call.done] == [winner]


async def test_an_urgent_request_passes_those_that_wait_for_memory(nursery):
    device = Puppet(**SLOW)
    async with trinn.open_runtime(backends=[device]) as runtime:
        model = await runtime.load(chain(4))
        crowd = [Call(nursery, model.run, sample()) for _ in range(20)]
        await settle()
        assert (runtime.statistics().requests_running, runtime.statistics().requests_waiting) == (4, 16)
        urgent = Call(nursery, model.run, sample(), priority=1)
        while not urgent.done:
            await device.step()
        assert not any(call.done for call in crowd)


async def test_a_heavy_model_does_not_starve_a_light_one(nursery):
    device = Puppet(**SLOW)
    async with trinn.open_runtime(backends=[device]) as runtime:
        heavy, light = await runtime.load(chain(20, "heavy")), await runtime.load(chain(2, "light"))
        for _ in range(8):
            Call(nursery, heavy.run, sample())
        await device.step()
        call = Call(nursery, light.run, sample())
        while not call.done:
            await device.step()
        assert len(device.ran) <= 8


@pytest.mark.parametrize(("executor", "at_once"), [("parallel", 10), ("dataflow", 1), ("linear", 1)])
async def test_executors_bound_what_is_launched_at_once(nursery, executor, at_once):
    one, other = Puppet("one", lanes=4), Puppet("other", lanes=4)
    async with trinn.open_runtime(backends=[one, other]) as runtime:
        model = await runtime.load(fork(), granularity="op", executor=executor)
        calls = [Call(nursery, model.run, sample()) for _ in range(2)]
        most = 0
        await settle()
        while one.jobs:
            most = max(most, len(one.jobs))
            await one.step()
        assert most == at_once
        assert all(call.result for call in calls)


@pytest.mark.parametrize(("executor", "follows_policy"), [("linear", False), ("dataflow", True)])
async def test_only_the_linear_order_is_fixed(nursery, executor, follows_policy):
    orders = []
    for favourite in ("left", "right"):
        device = Puppet()
        async with trinn.open_runtime(
            backends=[device], policy=lambda f, n=favourite: n not in f.operation
        ) as runtime:
            model = await runtime.load(fork(), granularity="op", executor=executor)
            Call(nursery, model.run, sample())
            await device.drain()
        orders.append(device.ran)
    if follows_policy:
        assert [order[-2] for order in orders] == ["right1", "left1"]
    else:
        assert orders == [["left0", "left1", "right0", "right1", "join"]] * 2


async def test_a_policy_sees_each_firing_and_sets_the_order(nursery):
    seen, device = [], Puppet(**SLOW)

    def newest_first(firing):
        seen.append(firing)
        return -firing.request

    async with trinn.open_runtime(backends=[device], policy=newest_first) as runtime:
        model = await runtime.load(chain(8))
        early = Call(nursery, model.run, sample(), priority=7)
        await device.step()
        late = Call(nursery, model.run, sample())
        while not (early.done or late.done):
            await device.step()
        assert late.done and not early.done
    assert seen[0] == trinn.Firing("chain", 0, 7, "chain0", pytest.approx(8 * 5e-3, rel=0.01))


async def test_a_policy_that_raises_fails_that_request_alone():
    async with trinn.open_runtime(backends=[Eager()], policy=lambda firing: 1 / firing.priority) as runtime:
        model = await runtime.load(chain(2), granularity="op")
        with pytest.raises(ZeroDivisionError):
            await model.run(sample())
        assert await model.run(sample(), priority=1)


def _op_actors():
    tasks, found = [trio.lowlevel.current_root_task()], []
    while tasks:
        task = tasks.pop()
        found += [task.name] * task.name.startswith("trinn op ")
        tasks += [child for nursery in task.child_nurseries for child in nursery.child_tasks]
    return sorted(found)


async def test_each_operation_is_a_live_task_until_the_model_closes():
    async with trinn.open_runtime(backends=[Eager()]) as runtime:
        async with await runtime.load(chain(3), granularity="op"):
            await settle()
            assert _op_actors() == ["trinn op chain0", "trinn op chain1", "trinn op chain2"]
            assert runtime.statistics().actors == 3
        assert _op_actors() == []
        assert runtime.statistics().actors == 0


class Ranking(Puppet):
    """Notes the ranks that it is given."""

    def __init__(self, **config):
        super().__init__(preempts=True, **config)
        self.ranks = {}

    def prioritize(self, token, rank):
        self.ranks[token] = rank

    @property
    def best(self):
        return min(self.ready, key=self.ranks.get)


async def test_a_backend_that_preempts_gets_whole_requests_and_lesser_work_keeps_no_urgent_one_out(nursery):
    device = Ranking(**SLOW)
    async with trinn.open_runtime(backends=[device]) as runtime:
        heavy, light = await runtime.load(chain(40, "heavy")), await runtime.load(chain(2, "light"))
        calls = [Call(nursery, heavy.run, sample()) for _ in range(4)]
        await settle()
        assert device.launched.count("heavy39") >= 1 and runtime.statistics().backends["puppet"].tasks_waiting
        urgent, fair = Call(nursery, heavy.run, sample(), priority=1), Call(nursery, light.run, sample())
        await settle()
        while not (urgent.done and fair.done):
            device.end(device.best)
            await settle()
        assert device.ran == [*(f"heavy{number}" for number in range(40)), "light0", "light1"]
        await device.drain()
        assert all(call.result for call in calls)


class Quiet(Ranking):
    """Rings only when the contract says that it must."""

    def __init__(self, **config):
        super().__init__(**config)
        self.reporting = set()

    def launch(self, task, after, *, report):
        job = super().launch(task, after, report=report)
        self.reporting |= {job} if report else set()
        return job

    def ring_for(self, job):
        if job in self.reporting or not self.jobs:
            super().ring_for(job)


@pytest.mark.parametrize(("levels", "passed"), [(4, 0), (7, 0), (11, 1)])
async def test_lesser_work_of_many_priorities_delays_an_urgent_request_by_a_task_at_most(
    nursery, levels, passed
):
    async with trinn.open_runtime(backends=[device := Quiet(**SLOW)]) as runtime:
        heavy = [await runtime.load(chain(70, "heavy")) for _ in range(3)]
        light = await runtime.load(chain(1, "light"))
        for priority in range(levels):
            Call(nursery, heavy[priority % 3].run, sample(), priority=priority)
            await settle()
        urgent = Call(nursery, light.run, sample(), priority=99)
        await settle()
        while not urgent.done:
            device.end(device.best)
            await settle()
        assert device.ran.index("light0") == passed


@pytest.mark.parametrize("batch", [None, trinn.Batch(max_size=1)])
async def test_two_crowded_priorities_leave_places_for_higher_ones(nursery, batch):
    async with trinn.open_runtime(backends=[Ranking(**SLOW)]) as runtime:
        model, running = await runtime.load(chain(2, shape=("n", 4)), batch=batch), []
        for priority in range(6):
            for _ in range(5):
                Call(nursery, model.run, sample(), priority=priority)
            await settle()
            running.append(runtime.statistics().requests_running)
        assert running == [4, 8, 10, 11, 12, 12]


async def test_a_policy_sets_the_ranks_of_a_backend_that_preempts(nursery):
    device = Ranking(**SLOW)
    async with trinn.open_runtime(backends=[device], policy=lambda firing: firing.model) as runtime:
        for name in "bca":
            Call(nursery, (await runtime.load(chain(2, name))).run, sample(), priority=ord(name))
            await settle()
        while device.jobs:
            device.end(device.best)
            await settle()
    assert device.ran == ["a0", "a1", "b0", "b1", "c0", "c1"]


async def test_a_policy_does_not_rank_a_cancelled_task_again(nursery):
    """A backend puts such a task first, since it holds its memory until it has ended."""
    device = Ranking(**SLOW)
    async with trinn.open_runtime(backends=[device], policy=lambda firing: -firing.request) as runtime:
        model = await runtime.load(chain(1))
        call = Call(nursery, model.run, sample())
        await settle()
        call.scope.cancel()
        await settle()
        device.ranks.clear()
        Call(nursery, model.run, sample())
        await settle()
        assert [job.cancelled for job in device.ranks] == [False]
        await device.drain()


@pytest.mark.parametrize("options", [{}, {"trace": len}, {"policy": lambda firing: -firing.priority}])
async def test_short_requests_run_inline_in_order_of_priority_and_obey_deadlines(monkeypatch, options):
    async with trinn.open_runtime(backends=["cpu"], **options) as runtime:
        model, ended, doomed = await runtime.load(chain(1)), [], trio.CancelScope()
        monkeypatch.setattr(runtime._backends["cpu"], "launch", None)

        async def call(name, priority, scope):
            with scope:
                await model.run(sample(), priority=priority)
                ended.append(name)
                doomed.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(call, "late", -1, doomed)
            for number in range(200):
                nursery.start_soon(call, number, number == 100, trio.CancelScope())
    assert ended.index(100) < 10 and len(ended) >= 200
    assert "late" not in ended[10:]


async def test_cancelled_requests_do_not_count_against_their_model(nursery):
    device = Ranking(**SLOW)
    async with trinn.open_runtime(backends=[device]) as runtime:
        heavy, light = await runtime.load(chain(10, "heavy")), await runtime.load(chain(2, "light"))
        for _ in range(20):
            call = Call(nursery, light.run, sample())
            await settle()
            call.scope.cancel()
            await device.drain()
        for model in (heavy, light):
            Call(nursery, model.run, sample())
        await settle()
        assert device.best.name == "light0"
