"""A plan in Graphviz's language: a box for each actor, coloured by its backend."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import cycle, groupby

from trinn.api.explanation import ActorInfo, Explanation, OperationInfo, printable

_FILLS = ("#cfe3f7", "#fddcb5", "#cdeac4", "#f6cfe3", "#e0d6f2", "#f7f0b8")
_MOST_LINES, _MOST_CHARACTERS = 12, 100


def as_dot(plan: Explanation) -> str:
    backends = sorted({actor.backend for actor in plan.actors})
    fills = dict(zip(backends, cycle(_FILLS)))
    statements = [
        f'graph [fontname="sans-serif", labelloc=t, label={_label([plan.name])}]',
        'node [fontname="sans-serif", fontsize=10, shape=box, style="filled,rounded", fillcolor=white]',
        f"inputs [label={_label(f'input {tensor}' for tensor in plan.inputs)}]",
        f"outputs [label={_label(f'output {tensor}' for tensor in plan.outputs)}]",
        *_stages(plan, fills),
    ]
    return "\n".join(["digraph plan {", *(f"  {statement};" for statement in statements), "}"])


def _stages(plan: Explanation, fills: Mapping[str, str]) -> Iterator[str]:
    """A stage starts when the one before it has ended, so a point joins the two."""
    stages = [list(actors) for _, actors in groupby(plan.actors, lambda actor: actor.stage)]
    joints = [f"stage{number}" for number in range(1, len(stages))]
    yield from (f"{joint} [shape=point]" for joint in joints)
    if not stages:
        yield "inputs -> outputs"
    for actors, start, end in zip(stages, ["inputs", *joints], [*joints, "outputs"], strict=False):
        awaited = {earlier for actor in actors for earlier in actor.after}
        for actor in actors:
            yield f'{actor.index} [fillcolor="{fills[actor.backend]}", label={_label(_lines(actor))}]'
            yield from (f"{earlier} -> {actor.index}" for earlier in actor.after or [start])
            if actor.index not in awaited:
                yield f"{actor.index} -> {end}"


def _lines(actor: ActorInfo) -> list[str]:
    lines = list(map(_line, actor.operations))
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 2 : -1] = [f"... {len(lines) - _MOST_LINES + 1} more"]
    reasons = dict.fromkeys(each.reason for each in actor.operations if each.reason != "preferred")
    return [f"actor {actor.index} on {actor.backend}", *lines, *(f"({reason})" for reason in reasons)]


def _line(operation: OperationInfo) -> str:
    return "  ".join([operation.op, operation.output, *map(str, operation.sources[:1])])


def _label(lines: Iterable[str]) -> str:
    """Left-aligned lines. Graphviz reads escapes and HTML entities even in a quoted string."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    cut = (line if len(line) <= _MOST_CHARACTERS else f"{line[: _MOST_CHARACTERS - 3]}..." for line in lines)
    return '"' + "".join(printable(line).translate(escapes) + "\\l" for line in cut) + '"'
