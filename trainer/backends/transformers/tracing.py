"""Works out a unit's costs by running it on fake tensors, which have shapes but no values."""

import logging
import math
import weakref
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.graph import get_gradient_edge
from torch.utils.flop_counter import flop_registry

from trainer.backends.tracing import GROUPED_MM, Operation, Tracer, grouped_flops
from trainer.backends.transformers.experts import SparseLayer
from trainer.backends.transformers.fusion.kernels import watch_rows
from trainer.backends.transformers.mixing import attention
from trainer.backends.transformers.mixing.mixers import WITHOUT_RECURRENCES, mixers_in
from trainer.backends.transformers.mixtures import Mixture
from trainer.backends.transformers.split import Split
from trainer.backends.transformers.units import LibraryUnit
from trainer.data.sequences import Sequences
from trainer.models.blocks.block import Footprint
from trainer.models.blocks.library import Attended, LibraryBlock, Routed, Work
from trainer.models.blocks.recurrence import Recurrence
from trainer.models.units import UnitSpec
from trainer.nn.attention.kernels import forget_masks
from trainer.nn.batch import microbatches
from trainer.nn.gradients import accumulator, attach_accumulator
from trainer.nn.grouped import Groups
from trainer.nn.step import Job
from trainer.nn.unit import lone_context

_SHORT = 256  # tokens
_LOOP_CALLS = 16  # so many more operations for twice the tokens mean a loop over them
aten = torch.ops.aten

logging.getLogger(FakeTensorMode.__module__).disabled = True  # it logs the failures that we handle


class Trace(NamedTuple):
    work: tuple[Work, ...]
    held: Footprint
    unreached: tuple[str, ...] = ()  # the trainable parameters that get no gradient, by local name
    routed: tuple[Routed, ...] = ()
    scores: Footprint = Footprint(0, 0, 0)  # the part of `held` that has a value for each pair
    attended: tuple[Attended, ...] = ()
    mixed: tuple[str, ...] = ()
    recurrences: tuple[Recurrence, ...] = ()
    fused_rows: tuple[tuple[str, float], ...] = ()  # `Fusion.rows`, by the module's path


def trace(
    spec: UnitSpec, dtype: torch.dtype, seq_len: int, packed: bool, hollow: bool = False
) -> Trace:
    """Each unit gets a new copy of the model, so that no trace depends on which came before it.

    If `hollow`, its recurrences are left out.
    """
    assert isinstance(spec.block, LibraryBlock)
    context = lone_context(dtype, seq_len)
    split = context.shared(Split, spec.block.model, context)  # its buffers keep their values
    if hollow:
        split.mixers = mixers_in(split.layers, WITHOUT_RECURRENCES)
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    forget_masks()
    attended: list[Attended] = []
    token = attention.TRACED.set(attended)
    try:
        with fake, torch.enable_grad(), torch.random.fork_rng(devices=[]):
            unit = LibraryUnit(spec, context)
            rows = watch_rows(split.layers[unit.index or 0], spec.block.fusions, dtype)
            for param in (param for param in unit.own.values() if param.requires_grad):
                attach_accumulator(param, torch.empty_like(param))
            found = _whole_sequence(unit, packed)._replace(attended=tuple(dict.fromkeys(attended)))
    except Exception:  # shapes depend on values, as where tokens are picked for each expert
        text = split.module.config.get_text_config(decoder=True)
        per_token = getattr(text, "num_experts_per_tok", None) or spec.block.expert_count
        return _estimate(spec, dtype.itemsize, seq_len, per_token)._replace(mixed=_mixed(split))
    finally:
        attention.TRACED.reset(token)
        forget_masks()
    recurrences = tuple(split.latest.recurrences) if split.latest else ()
    found = found._replace(fused_rows=tuple(rows.items()))
    return found._replace(mixed=_mixed(split), recurrences=recurrences)


def _mixed(split: Split) -> tuple[str, ...]:
    return tuple(split.latest.mixed) if split.latest else ()


def _whole_sequence(unit: LibraryUnit, packed: bool) -> Trace:
    """A layer that loops over its tokens is traced on short sequences, and extrapolated."""
    seq_len = unit.context.seq_len
    at = partial(_trace, unit, packed)
    if unit.block.kind == "head":
        one = at(unit.piece)
        whole = _scaled(one, seq_len / unit.piece)
        return whole._replace(held=whole.held._replace(workspace=one.held.workspace))
    if seq_len <= 2 * _SHORT or unit.block.kind == "embedding":
        return at(seq_len)
    looping_calls = at(_SHORT, fewest_calls=math.inf).work[0].calls + _LOOP_CALLS
    longer = at(2 * _SHORT, fewest_calls=looping_calls)
    if longer.work[0].calls < looping_calls:
        return at(seq_len)
    return _scaled(longer, seq_len / (2 * _SHORT))


def _scaled(found: Trace, factor: float) -> Trace:
    def scale(work: Work) -> Work:
        sizes = (
            "calls",
            "flops",
            "attention_flops",
            "activation_bytes",
            "score_flops",
            "score_bytes",
        )
        return replace(work, **{name: round(getattr(work, name) * factor) for name in sizes})

    held = Footprint(*(size * factor for size in found.held))
    routed = tuple(each._replace(stash=each.stash * factor) for each in found.routed)
    scores = Footprint(*(size * factor for size in found.scores))
    return Trace(tuple(map(scale, found.work)), held, found.unreached, routed, scores)


def _estimate(spec: UnitSpec, value_bytes: int, seq_len: int, per_token: int) -> Trace:
    """As if a token went through each matrix of its experts and all others, and both ends of each
    product were stashed twice.
    """
    matrices = [param for param in spec.params if len(param.shape) > 1 + param.is_expert]
    uses = {param: per_token if param.is_expert else 1 for param in matrices}
    values = sum(n * p.numel // (p.shape[0] if p.is_expert else 1) for p, n in uses.items())
    sizes = {p: n * sum(p.shape[-2:]) * seq_len * value_bytes for p, n in uses.items()}
    ends = sum(sizes.values())
    stashed = 2 * sum(size for p, size in sizes.items() if p.is_expert)
    assert isinstance(spec.block, LibraryBlock)
    routed = (Routed(per_token, math.prod(spec.block.model.state), stashed),) * bool(stashed)
    passes = "FIW" if any(param.trainable for param in matrices) else "FI"
    work = (Work(p, len(matrices), 2 * values * seq_len, 0, ends, values * 4) for p in passes)
    return Trace(tuple(work), Footprint(2 * ends, ends, ends), (), routed)


def _trace(unit: LibraryUnit, packed: bool, length: int, fewest_calls: float = 0) -> Trace:
    """The backward is left out after a forward of fewer than `fewest_calls` operations."""
    context = unit.context
    block = unit.block
    positions = np.arange(length)[None] % max(1, length - packed)  # the costliest sequence
    (batch,) = microbatches(Sequences(positions, positions, positions), 1, context.device, (0, 0))
    trained = {name: param for name, param in unit.own.items() if param.requires_grad}
    source = torch.empty(length, math.prod(block.model.state), dtype=unit.hidden_dtype)
    meter = _Meter([*unit.own.values(), *map(accumulator, trained.values())], length)
    vars(context.step)["defer"] = meter.weight_gradient
    calls: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
    if unit.sparse:
        vars(unit.sparse)["compute"] = partial(_one_expert, unit.sparse, meter, calls)
    with meter:
        x = batch.tokens if block.kind == "embedding" else source.requires_grad_().clone()
        y = unit(x, batch)
        outputs = context.step.collect().losses or [y] * y.requires_grad
        roots = list(map(get_gradient_edge, outputs))
        shape = y.shape
        del x, y, outputs
        stash = meter.held
        stashed_scores = meter.scores
        meter.phase = "I"
        if roots and meter.work["F"]["calls"] >= fewest_calls:
            torch.autograd.backward(roots, [torch.empty(shape, dtype=unit.hidden_dtype)])
    pending = 0 if block.kind == "head" else sum(meter.pending.values())
    unreached = (n for n, p in trained.items() if _key(accumulator(p)) not in meter.written)
    work = tuple(replace(Work(phase), **meter.work[phase]) for phase in "FIW")
    held = Footprint(stash, pending, meter.peak - stash)
    columns = (zip(*each, strict=True) for each in calls.values())
    routed = tuple(Routed(sum(rows) // length, max(w), sum(kept)) for rows, w, kept in columns)
    scores = Footprint(stashed_scores, 0, meter.most_scores - stashed_scores)
    return Trace(work, held, () if meter.guessed else tuple(unreached), routed, scores)


def _one_expert(
    layer: SparseLayer, meter: "_Meter", calls: Any, mixture: Mixture, rows: Tensor, groups: Groups
) -> Tensor:
    """Fake tensors have no counts, so the first expert gets all the rows.

    `calls` gets the number of rows, their width, and the bytes that the experts have kept.
    """
    sizes = [len(rows)] + [0] * (len(groups.counts) - 1)
    before = meter.held
    y = SparseLayer.compute(layer, mixture, rows, Groups(groups.counts, groups.watch, sizes))
    calls[mixture.path].append((*rows.shape, meter.held - before))
    return y


def _key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


class _Meter(Tracer):
    """Counts each pass's arithmetic and traffic, and the bytes that are alive."""

    def __init__(self, resident: list[Tensor], length: int) -> None:
        super().__init__(self._count_work)
        self.phase = "F"
        self.held = 0
        self.peak = 0
        self.scores = 0  # of the bytes that are held
        self.most_scores = 0
        self._length = length
        self.work: dict[str, Any] = defaultdict(Counter)
        self.pending: dict[Any, int] = {}  # the sizes of the storages that W reads
        self.written: set[int] = set()
        self.guessed = False  # whether the model has read a value, which fake tensors lack
        self._resident = set(map(_key, resident))
        self._alive: dict[int, int] = {}  # for each storage, a number that is never used again
        self._older: set[int] = set()
        self._count = 0

    def weight_gradient(self, job: Job) -> None:
        phase = self.phase
        self.phase = "W"
        self._older = set(self._alive.values())
        job()
        self.phase = phase

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten._local_scalar_dense.default:
            self.guessed = True
            return False if args[0].dtype == torch.bool else 0
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _count_work(self, operation: Operation) -> None:
        func = operation.func
        outputs = operation.outputs
        if func.is_view or func.namespace == "prim" or not outputs:
            return
        work = self.work[self.phase]
        work["calls"] += 1
        work.update(flops := _flops(operation))
        if any(map(self._is_scores, operation.inputs + outputs)):
            work["score_flops"] += flops.get("flops", 0)
        for tensor in operation.inputs + outputs:
            moved = min(tensor.nbytes, tensor.untyped_storage().nbytes())
            if _key(tensor) not in self._resident:
                work["activation_bytes"] += moved
                work["score_bytes"] += moved * self._is_scores(tensor)
            elif "index" not in func.__name__:  # looking up rows does not move the table
                work["weight_bytes"] += moved
            if self.phase == "W" and (number := self._alive.get(_key(tensor))) in self._older:
                self.pending[number] = tensor.untyped_storage().nbytes()
        for tensor in outputs:
            self._hold(tensor)

    def _hold(self, tensor: Tensor) -> None:
        key = _key(tensor)
        storage = tensor.untyped_storage()
        if key in self._resident:
            self.written.add(key)
        elif key not in self._alive:
            self._count += 1
            self._alive[key] = self._count
            self.held += storage.nbytes()
            self.peak = max(self.peak, self.held)
            scores = storage.nbytes() * self._is_scores(tensor)
            self.scores += scores
            self.most_scores = max(self.most_scores, self.scores)
            weakref.finalize(storage, self._release, key, storage.nbytes(), scores)

    def _release(self, key: int, size: int, scores: int) -> None:
        del self._alive[key]
        self.held -= size
        self.scores -= scores

    def _is_scores(self, tensor: Tensor) -> bool:
        """Whether it has a value for each pair of tokens, as attention's scores and masks do.

        The traced document may be one token shorter than its row, and a sink adds a key.
        """
        has_heads = tensor.dim() > 3 or (tensor.dim() == 3 and len(tensor) > 1)
        return has_heads and all(abs(size - self._length) <= 1 for size in tensor.shape[-2:])


def _flops(operation: Operation) -> dict[str, float]:
    func, args, kwargs, result = operation
    if "flash_attention" in func.__name__:
        backward = "backward" in func.__name__
        q, k = args[backward : backward + 2]
        visible = 0.5 if operation.argument("is_causal") else 1.0
        return {"attention_flops": (10 if backward else 4) * q.numel() * k.shape[2] * visible}
    if func.overloadpacket is GROUPED_MM:
        return {"flops": grouped_flops(args[0].shape, args[1].shape)}
    product = aten.addmm if func.overloadpacket is aten.addmm_ else func.overloadpacket
    formula = flop_registry.get(product)
    return {"flops": formula(*args, **kwargs, out_val=result)} if formula else {}
