"""Runs the forward-only pass, one round of examples at a time, and stores its results."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from trainer.backends.backend import backend_of
from trainer.checkpoint.collective_io import on_first
from trainer.checkpoint.loading import CheckpointLoader
from trainer.config.schema import MeshConfig
from trainer.data.documents import Counts, Example
from trainer.data.tree.step import lay_out
from trainer.engine.engine import Engine
from trainer.errors import RunError
from trainer.losses.loss import REFERENCE, TEACHER_IDS, TEACHER_LOGPROBS
from trainer.models.parameters import ParamSpec, Shard
from trainer.nn.batch import tree_batch
from trainer.nn.scoring import Scored, Scoring
from trainer.nn.state import WeightSource
from trainer.parallel.world import World
from trainer.planning.plan import Layout
from trainer.training.reference.scorer import Scorer
from trainer.training.reference.store import Segment, Store
from trainer.training.reference.survey import Survey

# Results are stored once there are so many, or after so long. A job that is killed loses no more.
_SEGMENT_BYTES = 2**27
_SEGMENT_S = 20.0


class _Part(NamedTuple):
    """Some targets' results. Documents are numbered through the round's examples."""

    documents: Counts
    indices: Counts  # among its document's trained tokens
    ids: np.ndarray
    logprobs: np.ndarray


def scoring_engine(
    scorer: Scorer, layout: Layout, world: World, loader: CheckpointLoader
) -> Engine:
    config = scorer.config
    model = scorer.model

    def weights(fresh: WeightSource) -> WeightSource:
        source = loader.weights(backend_of(model).first_weights(config.model, fresh))

        def as_in_training(param: ParamSpec, shard: Shard) -> Tensor:
            # This engine freezes all parameters, and the loader looks elsewhere for frozen ones.
            return source(model.params[param.name], shard)

        return as_in_training

    mesh = layout.mesh
    axes = MeshConfig(mesh.pp, mesh.tp, mesh.dp, mesh.sequence_parallel, mesh.cp, mesh.ep)
    world.doing(f"building its stage of {scorer.name}")
    engine = Engine(replace(config, mesh=axes), model, layout, world, weights, trains=False)
    engine.context.scoring = Scoring(scorer.top, engine.context.tp)
    loader.check_frozen_weights()
    return engine


class ForwardPass:
    """Every rank makes every call. Rank 0 collects the results, and writes them."""

    def __init__(self, scorer: Scorer, engine: Engine, store: Store) -> None:
        self._scorer = scorer
        self._engine = engine
        self._store = store
        self._rounds: list[Segment] = []  # whose `edges` are still their examples' rows
        self._written_at = time.monotonic()

    def run(self, listed: Survey, examples: Sequence[Example]) -> None:
        engine = self._engine
        world = engine.world
        batching = engine.layout.batching
        scoring = engine.context.scoring
        assert batching and isinstance(scoring, Scoring)
        step = lay_out([examples], batching, engine.layout.mesh.dp)
        engine.eval_batch([tree_batch(t, world.device) for t in step.microbatches(engine.place.dp)])
        first_documents = np.cumsum([0, *(len(example.trained_counts) for example in examples)])
        own = [_part(scored, first_documents) for scored in scoring.results]
        scoring.results.clear()
        parts = [part for each in world.gather(own) for part in each]
        world.doing("waiting for rank 0 to store results" if world.rank else "storing results")
        on_first(world, partial(self._add, listed, parts))

    def finish(self) -> None:
        on_first(self._engine.world, self._write)

    def _add(self, listed: Survey, parts: list[_Part]) -> None:
        documents, indices, ids, logprobs = map(np.concatenate, zip(*parts, strict=True))
        if np.isnan(logprobs).any():
            raise RunError(
                f"The log-probabilities of {self._scorer.name} are not numbers. Check its weights, "
                "or use train.precision=fp32."
            )
        if self._scorer.top:
            order = np.lexsort((indices, documents))
            columns = {TEACHER_IDS: ids[order].ravel(), TEACHER_LOGPROBS: logprobs[order].ravel()}
        else:
            sums = np.bincount(documents, logprobs[:, 0])  # in fp64
            columns = {REFERENCE: sums.astype(np.float32)}
        self._rounds.append({"keys": listed.keys, "edges": listed.rows, **columns})
        size = sum(values.nbytes for each in self._rounds for values in each.values())
        if size >= _SEGMENT_BYTES or time.monotonic() - self._written_at >= _SEGMENT_S:
            self._write()

    def _write(self) -> None:
        if rounds := self._rounds:
            segment = {name: np.concatenate([each[name] for each in rounds]) for name in rounds[0]}
            self._store.write(segment | {"edges": np.append(0, np.cumsum(segment["edges"]))})
        self._rounds = []
        self._written_at = time.monotonic()


def _part(scored: Scored, first_documents: Counts) -> _Part:
    """A node that documents share is a target in each of them."""
    targets = scored.tree.targets
    own = np.isin(targets.nodes, scored.nodes)  # cp divides a microbatch
    rows = scored.nodes.searchsorted(targets.nodes[own])
    return _Part(
        first_documents[targets.examples[own]] + targets.numbers[own],
        targets.indices[own],
        scored.ids.cpu().numpy()[rows],
        scored.logprobs.cpu().numpy()[rows],
    )
