"""The steps of `Runtime.load_generator`."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from functools import partial

import trio

from trinn.actors.generation.pool import PagePool
from trinn.actors.generation.sampling import Sampler
from trinn.actors.generation.scheduler import Scheduler
from trinn.actors.system import ActorSystem
from trinn.actors.threads import in_thread
from trinn.api.folders import Folder
from trinn.api.generation.engines import Engine, Paged, Unpaged
from trinn.api.generation.generator import Generator
from trinn.api.generation.prompts import Reader
from trinn.api.generation.settings import Settings
from trinn.api.generation.text import Text
from trinn.api.hub import is_on_the_hub
from trinn.api.loading import find_entry, load_graph, load_kept, load_model
from trinn.api.model import Model
from trinn.api.model_cache import Entry
from trinn.api.options import Options
from trinn.api.scopes import Lifetime
from trinn.api.sources import read_file, read_graph
from trinn.backends.reference import evaluate
from trinn.compiler.decoders.paging import paged_step
from trinn.compiler.decoders.ports import HAS_PAST, Ports
from trinn.compiler.decoders.positions import find_short_context
from trinn.compiler.decoders.probes import Probes, Unrecognised
from trinn.compiler.decoders.unpaged import empty_cache, unpaged_step
from trinn.errors import Error, InputError, ModelError, UnsupportedError
from trinn.graph.cached_attention import noting_layers
from trinn.graph.ir import Graph, folding
from trinn.graph.ops.paged import PAGE
from trinn.graph.types import Array

UNSTATED_CONTEXT = 2048
"""For a model whose folder does not say how long its sequences may be."""


@dataclass
class _Facts:
    """What the model's file tells of a decoder. `words` is the size of a page, if it has pages."""

    vocabulary: int
    context: int
    needs_encoder: bool
    cache: str = f"paged, {PAGE} tokens to a page"
    words: int = 0
    short_context: int = 0
    empty: dict[str, Array] = field(default_factory=dict)


@dataclass
class _Decoder:
    """Its `graphs` end with that of the usual step. There are none if the cache's `entry` has that step."""

    folder: Folder
    settings: Settings
    facts: _Facts
    encoder: str | None
    graphs: list[Graph]
    entry: Entry | None


async def load_generator(
    system: ActorSystem, source: str | os.PathLike[str], context: int | None, options: Options
) -> Generator:
    preferences, of_parts = options.preferences, replace(options, max_waiting=None)
    halves = preferences.precision == "float16" and preferences.backends[0].config.half_precision
    read = partial(_read, source, context, of_parts, halves=halves)
    decoder = await in_thread(read, abandon_on_cancel=is_on_the_hub(source))
    settings, facts, entry = decoder.settings, decoder.facts, decoder.entry
    name = entry.kept.signature.model if entry and entry.kept else decoder.graphs[-1].name
    models: list[Model] = []
    lifetime, serving = Lifetime(f"{name}: the generator"), trio.CancelScope()
    lifetime.on_close = partial(_stop, serving, models)
    try:
        if entry and entry.kept:
            models.append(await load_kept(system, entry, of_parts))
        while decoder.graphs:
            models.append(await load_graph(system, decoder.graphs, of_parts, entry))
        first, later, encoder = models[0], models[-1], None
        if decoder.encoder is not None:
            models.append(encoder := await load_model(system, decoder.encoder, of_parts))
        # A tokenizer takes tens of megabytes, so it comes once the compiler has given its own back.
        text = await in_thread(_read_text, decoder.folder, abandon_on_cancel=is_on_the_hub(source))
        engine: Engine = Unpaged(system, first, later, facts.empty)
        if facts.words:
            host = next(backend for backend in preferences.backends if backend.config.host_memory)
            pool = PagePool(later._compiled.networks, host, facts.words)
            scheduler = Scheduler(system, name, later._compiled.runner, pool, facts.context)
            system.spawn(partial(_serve, serving, scheduler), f"generator {name}")
            engine = Paged(scheduler)
    except BaseException as error:
        lifetime.close()
        for model in models if isinstance(error, Exception) else ():
            await model.aclose()
        raise
    vocabulary = facts.vocabulary
    return Generator(
        explanation=replace(later.explain(), cache=facts.cache),
        engine=engine,
        reader=Reader(text, vocabulary, facts.context, encoder, settings.start, settings.is_start_unique),
        greedy=Sampler(
            suppressed=[token for token in settings.suppressed if token < vocabulary],
            suppressed_first=[token for token in settings.suppressed_first if token < vocabulary],
        ),
        ends=frozenset(settings.ends or (text.ends if isinstance(text, Text) else ())),
        short_context=facts.short_context,
        max_waiting=options.max_waiting,
        numbers=system.request_numbers,
        lifetime=lifetime,
        models=models,
    )


@trio.lowlevel.enable_ki_protection
async def _serve(scope: trio.CancelScope, scheduler: Scheduler) -> None:
    with scope:
        await scheduler.serve()


def _stop(serving: trio.CancelScope, models: list[Model]) -> None:
    serving.cancel()
    for model in models:
        model._lifetime.close()


def _read(source: str | os.PathLike[str], context: int | None, options: Options, *, halves: bool) -> _Decoder:
    folder = Folder(source)
    settings = Settings.of(folder)
    entry = None
    if settings.first_file is None:  # a key covers one model's files
        entry = find_entry(folder.address(settings.file), options, ("generator", context, settings))
    if entry and entry.kept:
        facts: _Facts = entry.kept.notes
        graphs: list[Graph] = []
    else:
        facts, graphs = _import(folder, settings, context, entry, halves=halves)
        if entry:
            entry.notes = facts
    encoder = folder.address(settings.encoder_file(folder)) if facts.needs_encoder else None
    return _Decoder(folder, settings, facts, encoder, graphs, entry if len(graphs) < 2 else None)


def _read_text(folder: Folder) -> Text | Error:
    try:
        return Text(folder)
    except (InputError, UnsupportedError) as lack:  # token ids need none
        return type(lack)(str(lack))


def _import(
    folder: Folder, settings: Settings, context: int | None, entry: Entry | None, *, halves: bool
) -> tuple[_Facts, list[Graph]]:
    address = folder.address(settings.file)
    with noting_layers() as noted:
        graph = read_file(entry.origin, None, None) if entry else read_graph(address, None)
    ports = Ports.of(graph, settings.heads, settings.head_size)
    first = ports if HAS_PAST in ports.inputs else None
    if settings.first_file is not None:
        first = Ports.of(read_graph(folder.address(settings.first_file), None))
    tables = [layer.tables[0].shape[0] for layer in noted if layer.tables]
    lengths = [length for length in (context, settings.context, *tables) if isinstance(length, int)]
    facts = _Facts(_vocabulary(ports), min(lengths, default=UNSTATED_CONTEXT), ports.needs_encoder)
    with folding(evaluate):
        probes = Probes(ports, facts.context, first)
        facts.short_context = find_short_context(probes)
        try:
            step = paged_step(probes, noted, facts.short_context, halves=halves)
            return replace(facts, words=step.words), [step.graph]
        except Unrecognised as why:
            facts.cache, facts.empty = f"not paged, since {why}", empty_cache(ports)
        graphs = [] if first is None else [unpaged_step(first, has_past=False)]
        return facts, [*graphs, unpaged_step(ports, has_past=True)]


def _vocabulary(ports: Ports) -> int:
    dims = ports.logits.type.dims
    if not dims or not isinstance(dims[-1], int):
        raise ModelError(f"{ports.graph.name}: its logits are {ports.logits.type}, with no fixed vocabulary")
    return dims[-1]
