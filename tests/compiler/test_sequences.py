"""How `granularity="auto"` cuts a plan into actors."""

import pytest

from tests.compiler.plans import loaded
from tests.doubles import Eager, chain, fork


def groups(model):
    return [[each.sources[0].name for each in actor.operations] for actor in model.explain().actors]


@pytest.mark.parametrize(
    ("seconds", "sizes"),
    [(1e-5, [7]), (0.6e-3, [4, 3]), (0.7e-3, [3, 4]), (1.5e-3, [2, 2, 2, 1]), (3e-3, [1] * 7)],
)
async def test_joining_stops_at_about_two_milliseconds(seconds, sizes):
    async with loaded(chain(7), [Eager(overhead=seconds)]) as model:
        assert list(map(len, groups(model))) == sizes


async def test_op_granularity_joins_nothing():
    async with loaded(chain(7), [Eager()], granularity="op") as model:
        assert list(map(len, groups(model))) == [1] * 7


async def test_a_tiny_model_is_one_actor_branches_and_all():
    async with loaded(fork(), [Eager()]) as model:
        assert len(groups(model)) == 1


async def test_heavy_independent_branches_are_never_joined():
    async with loaded(fork(), [Eager(overhead=0.9e-3)]) as model:
        assert groups(model) == [["left0", "left1"], ["right0", "right1"], ["join"]]
        assert [actor.after for actor in model.explain().actors] == [(), (), (0, 1)]
