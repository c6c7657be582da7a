"""The steps of `Runtime.load`: find a model in the cache or else import it, and make it a `Model`."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trinn.actors.padding import NO_PADDING, Padding
from trinn.actors.system import ActorSystem
from trinn.actors.threads import import_in_thread, in_thread
from trinn.api.explanation import Explanation, describe_actors, describe_free, describe_memory
from trinn.api.fallbacks import warn_of_fallbacks
from trinn.api.hub import is_on_the_hub
from trinn.api.model import Model
from trinn.api.model_cache import Entry, open_entry
from trinn.api.options import Options
from trinn.api.padding import checked_padding
from trinn.api.signature import Signature, is_plain
from trinn.api.sources import ModelSource, Reimport, find_file, read_again, read_file, read_source
from trinn.api.specialising import Overridden, Staged
from trinn.api.variants import Compiled, MakeGraph, Variants, start
from trinn.errors import Error, MemoryLimitError, UnsupportedError, needing_memory, restated
from trinn.graph.descriptions import Metadata
from trinn.graph.ir import Graph, defaults_of, metadata_of


def find_entry(source: ModelSource, options: Options, details: object = None) -> Entry | None:
    """Find a model's place in the cache, if it may have one. `details` add to its key. This blocks."""
    # A measured placement follows timings, which may be taken again.
    if not options.cache or options.placement == "measured" or not isinstance(source, str | os.PathLike):
        return None
    # Every option counts but these, which only the actors read, so a new one cannot be forgotten.
    chosen = vars(options) | {"preferences": None, "max_waiting": None, "variables": None, "details": details}
    chosen["batch"] = options.batch and ("batched", bool(options.batch.pad))
    with needing_memory(name := Path(source).name, "read it"):
        return open_entry(*find_file(source), name, options.preferences, chosen)


async def load_model(system: ActorSystem, source: ModelSource, options: Options) -> Model:
    # A download cannot be stopped, and may take too long to wait for.
    is_remote = is_on_the_hub(source)
    entry = await in_thread(find_entry, source, options, abandon_on_cancel=is_remote)
    reimport: Reimport | None = None
    if entry is None:
        read = partial(read_source, source, options.outputs, options.signature)
        graph, reimport = await in_thread(read, abandon_on_cancel=is_remote)
    elif entry.kept is None:
        read_it = partial(read_file, entry.origin, options.outputs, options.signature)
        graph = await in_thread(read_it, abandon_on_cancel=is_remote)
        reimport = partial(read_again, entry.origin, options.outputs) if defaults_of(graph) else None
    else:
        return await load_kept(system, entry, options)
    # The plans hold all the weights that are still needed, so nothing here may keep the graph.
    graphs = [graph]
    del graph
    return await load_graph(system, graphs, options, entry, reimport, is_shared=isinstance(source, Graph))


async def load_kept(system: ActorSystem, entry: Entry, options: Options) -> Model:
    """Start a model that the cache has."""
    assert entry.kept is not None
    (signature, metadata, program, _), entry.kept = entry.kept, None
    reimport = partial(read_again, entry.origin, options.outputs) if signature.defaults else None
    with _named(signature.model):
        compiled = await start(system, signature.model, program, options)
    return await _finish(system, signature, metadata, compiled, reimport, options)


async def load_graph(
    system: ActorSystem,
    graphs: list[Graph],
    options: Options,
    entry: Entry | None = None,
    reimport: Reimport | None = None,
    *,
    is_shared: bool = False,
) -> Model:
    """Take the first of `graphs` out of the list, compile it, store it as `entry`, and start it."""
    signature = Signature.of(graphs[0], can_override=reimport is not None)
    metadata = metadata_of(graphs[0])
    keep = None if entry is None else partial(entry.keep, signature, metadata)
    with _named(signature.model):
        if options.batch is not None:
            _require_stackable(signature, is_padded=bool(options.batch.pad))
        take_graph = partial(graphs.pop, 0)
        compiled = await _compile(system, options, take_graph, is_whole=True, is_shared=is_shared, keep=keep)
    return await _finish(system, signature, metadata, compiled, reimport, options)


async def _finish(
    system: ActorSystem,
    signature: Signature,
    metadata: Metadata,
    compiled: Compiled,
    reimport: Reimport | None,
    options: Options,
) -> Model:
    with _named(signature.model):
        padding = await _padding(system, signature, compiled, options)
    whole, overridden = compiled, None
    if reimport is not None:
        variants = Variants(system, partial(_compile, system, replace(options, batch=None)))
        overridden = Overridden(system, reimport, variants)
        whole = replace(compiled, caches=[*compiled.caches, overridden.variants])
    plans = [network.account.plan for network in compiled.networks]
    warn_of_fallbacks(signature.model, plans, options.preferences)
    explanation = _explain(signature, compiled, options)
    return Model(
        signature,
        metadata,
        partial(_explain, signature, compiled, options) if compiled.caches else lambda: explanation,
        whole,
        overridden,
        system,
        options.max_waiting,
        options.batch,
        padding,
        options.variables,
    )


async def _padding(
    system: ActorSystem, signature: Signature, compiled: Compiled, options: Options
) -> Padding:
    if options.batch is None or not options.batch.pad:
        return NO_PADDING
    is_half = options.preferences.precision == "float16"
    try:
        return await checked_padding(
            options.batch, signature, compiled, system.request_numbers, is_half=is_half
        )
    except BaseException:
        compiled.stop()
        raise


def _require_stackable(signature: Signature, *, is_padded: bool) -> None:
    for info in (*signature.inputs, *signature.outputs) if is_padded else signature.inputs:
        if not is_plain(info):
            raise UnsupportedError(
                f"it cannot be batched: {info} is not a tensor of numbers. Load it without batch=."
            )


@contextmanager
def _named(model: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise restated(error, model) from error.__cause__
    except MemoryError as error:
        raise MemoryLimitError(f"{model}: there is not enough memory to load it") from error


async def _compile(system: ActorSystem, options: Options, make_graph: MakeGraph, **how: Any) -> Compiled:
    await import_in_thread("trinn.api.compiling")  # a model from the cache starts without the passes
    from trinn.api.compiling import compile_graph

    return await compile_graph(system, options, make_graph, **how)


def _explain(signature: Signature, compiled: Compiled, options: Options) -> Explanation:
    accounts = [network.account for network in compiled.all_networks()]
    plans, constants = [account.plan for account in accounts], Counter[str]()
    for memory, buffer in (stored for account in accounts for stored in account.stored):
        constants[memory.id] += buffer.nbytes
    return Explanation(
        name=signature.model,
        inputs=signature.inputs,
        outputs=signature.outputs,
        executor=options.executor,
        granularity=options.granularity,
        actors=describe_actors(plans),
        free=describe_free(plans),
        memory=describe_memory(plans, constants),
        deferred=compiled.runner.operator if isinstance(compiled.runner, Staged) else None,
    )
