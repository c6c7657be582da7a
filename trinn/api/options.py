"""The options that callers give. A wrong one is a mistake in the program, not in its data."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypeVar, get_args

from trinn.actors.batcher import Batch
from trinn.actors.ordering import ExecutorName
from trinn.compiler.placement import Preferences

GranularityName: TypeAlias = Literal["auto", "op"]
PlacementName: TypeAlias = Literal["preferred", "measured"]
VariablesName: TypeAlias = Literal["refuse", "reset"]

LAST_RESORT = "reference"
"""The backend that every list of backends has, since it runs everything."""

Entry = TypeVar("Entry")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `Runtime.load`."""

    preferences: Preferences
    placement: PlacementName
    executor: ExecutorName
    granularity: GranularityName
    max_waiting: int | None
    signature: str | None = None
    outputs: Sequence[str] | None = None
    batch: Batch | None = None
    variables: VariablesName = "refuse"
    cache: bool = True

    def __post_init__(self) -> None:
        require_choice("placement", self.placement, get_args(PlacementName))
        require_choice("executor", self.executor, get_args(ExecutorName))
        require_choice("granularity", self.granularity, get_args(GranularityName))
        require_choice("variables", self.variables, get_args(VariablesName))
        if self.max_waiting is not None:
            require_at_least("max_waiting", self.max_waiting, 0)
        if not isinstance(self.batch, Batch | None):
            raise TypeError(f"batch must be a trinn.Batch, such as Batch(max_size=8), got {self.batch!r}")


def require_list(option: str, given: Sequence[Entry]) -> list[Entry]:
    if isinstance(given, str):
        raise TypeError(f'{option} must be a list, such as ["{given}"]')
    if not (entries := list(given)):
        raise ValueError(f"{option} cannot be empty")
    return entries


def require_choice(option: str, given: str, choices: Sequence[str]) -> None:
    if given not in choices:
        raise ValueError(f"{option} must be {' or '.join(map(repr, choices))}, got {given!r}")


def require_at_least(option: str, given: int, least: int) -> int:
    if operator.index(given) < least:
        raise ValueError(f"{option} must be at least {least}, got {given}")
    return operator.index(given)
