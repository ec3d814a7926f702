"""The embedding, a layer or the head of the library's model, as a unit of the pipeline."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.backends.transformers.dropout import AdapterDropout
from trainer.backends.transformers.experts import SparseLayer
from trainer.backends.transformers.fusion.kernels import fuse
from trainer.backends.transformers.split import Split
from trainer.errors import InputError
from trainer.models.blocks.library import LibraryBlock
from trainer.models.blocks.residual import is_adapter
from trainer.models.blocks.score import SCORE
from trainer.models.units import UnitSpec
from trainer.nn.batch import Batch, seed_of
from trainer.nn.linear import lora_names
from trainer.nn.loss import Report, Scores, Weigh, best_other, head_loss
from trainer.nn.score import score_gradient
from trainer.nn.unit import RankContext, Unit

_LOGITS_AT_ONCE = 2**26
_TRAINED_PIECE = 1024  # tokens


def seed_document(batch: Batch, sequence: int, start: int, unit: str) -> None:
    """Seed what a unit draws for a document, whatever the layout and however often it runs."""
    seed = seed_of(batch.dropout_seed, batch.global_index(sequence), start, unit)
    device = batch.tokens.device
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


class LibraryUnit(Unit):
    """Hidden states travel as (tokens, features), whatever shape the model gives them."""

    block: LibraryBlock

    def __init__(self, spec: UnitSpec, context: RankContext, selective: bool = False) -> None:
        super().__init__(spec, context, selective)
        self.split: Split = context.shared(Split, self.block.model, context)
        self.index = int(self.name.removeprefix("layers.")) if spec.kind == "layer" else None
        tensors: dict[str, Tensor] = {p.name: context.parameter(p) for p in spec.params}
        self.split.adopt(tensors, self.index)
        first_fp32 = self.block.model.first_fp32_layer
        self.hidden_dtype = context.dtype if first_fp32 is None else torch.float32
        # An embedding in bf16 sends its result in fp32 too, so that all transfers are alike.
        self._input_dtype = context.dtype if self.index == 0 and first_fp32 else self.hidden_dtype
        if self.index is not None and context.compiled:
            fuse(self.split.layers[self.index], self.block.fusions, context.dtype)
        self.sparse = None
        if self.index is not None and self.block.expert_count:
            mixtures = self.split.mixtures[self.index]
            names = dict(zip(self.own, tensors, strict=True))
            model = self.block.model
            self.sparse = SparseLayer(self.name, model, context, mixtures, self.own, names)
        adapters = (p.name for p in spec.params if is_adapter(p.name) and not p.is_expert)
        self._adapted = {name.rpartition(".")[0] for name in adapters}
        self._bypassed: set[str] = set()
        self._dropout: AdapterDropout | None = None  # while a forward with dropout runs
        for name in self._adapted:
            module = self.split.module.get_submodule(name)
            transposed = not isinstance(module, nn.Linear)
            matrices = [tensors[key] for key in lora_names(name, transposed)]
            module.register_forward_hook(partial(self._adapt, name, matrices))

    def _adapt(
        self, name: str, matrices: list[Tensor], module: nn.Module, args: tuple[Tensor], y: Tensor
    ) -> Tensor:
        self._bypassed.discard(name)
        first, second = matrices if isinstance(module, nn.Linear) else (m.T for m in matrices)
        x = args[0].to(first.dtype)
        scale = self.block.model.lora_scale
        if self._dropout:
            x = x * self._dropout.keep_mask(name, x)
            scale /= 1 - self._dropout.rate
        return y + F.linear(F.linear(x, first) * scale, second)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if self.block.kind == "head":
            return self._loss(x, batch)
        model = self.block.model
        split = self.split
        results = []
        is_one_call = model.is_one_call(batch.tree is not None)
        places = [(0, batch)] if is_one_call else list(_documents(batch))
        if self.index is not None:
            x = x.to(self._input_dtype)
            calls = split.calls(batch, [part for _, part in places])
            states = x.split([part.tokens.numel() for _, part in places]) if places[1:] else [x]
        self._bypassed = set(self._adapted)
        if model.lora_dropout and batch.dropout_seed is not None:
            self._dropout = AdapterDropout(batch, self.context.seq_len, model.lora_dropout)
        for n, (offset, part) in enumerate(places):
            if self._dropout:
                self._dropout.tokens = range(offset, offset + part.tokens.numel())
            if not is_one_call:
                seed_document(batch, *_origin(batch, n, offset), self.name)
            if self.index is None:
                y = split.embed(part)
            else:
                hidden = states[n].view(*part.tokens.shape, *model.state)
                if self.sparse:
                    self.sparse.begin_call(batch, offset, part.tokens.numel())
                y = split.layer(self.index, hidden, part, calls[n][self.index], self.sparse)
                self._refuse_bypassed_mixers(part)
            results.append(y.reshape(part.tokens.numel(), -1).to(self.hidden_dtype))
        self._dropout = None
        if self.sparse:
            served = self.sparse.end_microbatch(batch, len(places))
            results += [rows.reshape(0, x.shape[1]) for rows in served]
        if self._bypassed:
            raise InputError(
                f"The model reads the weight of {min(self._bypassed)} without calling that module, "
                "so its adapter would have no effect. Choose lora.targets without it."
            )
        return results[0] if len(results) == 1 else torch.cat(results)

    def _refuse_bypassed_mixers(self, batch: Batch) -> None:
        """The self-check runs on a CPU, and cannot see a kernel that only a GPU is given."""
        assert self.split.latest
        if batch.documents and (missed := set(self.block.mixed) - set(self.split.latest.mixed)):
            raise InputError(
                f"On this device, transformers gives the {min(missed)} of {self.name} to a kernel "
                "that Stagewise does not know, which would run across documents. Uninstall that "
                "kernel's package, or install an earlier transformers."
            )

    def _loss(self, x: Tensor, batch: Batch) -> Tensor:
        if scoring := self.context.scoring:
            return scoring.add(batch, x, self.piece, lambda rows: [(0, self._logits(rows, None))])
        head_pass = partial(self._head_pass, batch.dropout_seed)
        loss, grad = head_loss(self.context, batch, x.detach(), head_pass, self._is_trained)
        if torch.is_grad_enabled():
            self.context.step.add_loss((x * grad).sum())  # a term whose gradient is `grad`
        return loss

    @property
    def _is_trained(self) -> bool:
        return any(param.requires_grad for param in self.own.values())

    @property
    def piece(self) -> int:
        """How many tokens' logits exist at once: a sequence has two pieces or more.

        Each piece reads and writes a trained table's whole accumulator. So its logits, at 8 bytes
        each, may take as much memory as that does.
        """
        seq_len = self.context.seq_len
        model = self.block.model
        pieces = math.ceil(seq_len * model.vocab / _LOGITS_AT_ONCE)
        if self._is_trained:
            pieces = min(pieces, math.ceil(seq_len / min(_TRAINED_PIECE, model.state[-1] / 2)))
        return math.ceil(seq_len / max(2, pieces))

    def _logits(self, hidden: Tensor, dropout_seed: tuple[int, int] | None) -> Tensor:
        # The stubs replace all that the model makes of these tokens.
        part = _alone(hidden.new_zeros(1, len(hidden), dtype=torch.long), dropout_seed)
        state = hidden.view(*part.tokens.shape, *self.block.model.state)
        return self.split.run(part, lambda *_: state).flatten(0, 1)

    def _head_pass(
        self,
        dropout_seed: tuple[int, int] | None,
        x: Tensor,
        labels: Tensor,
        report: Report,
        weigh: Weigh | None,
    ) -> Tensor:
        """Each piece's backward follows its forward at once, so its logits can be freed."""
        size = self.piece
        grad = torch.empty_like(x)
        for start in range(0, len(x), size):
            piece = slice(start, start + size)
            hidden = x[piece].detach().requires_grad_(bool(weigh))
            rows = labels[piece].clamp(min=0)
            with torch.set_grad_enabled(bool(weigh)):
                self._head_piece(hidden, dropout_seed, rows, piece, report, weigh)
            if hidden.grad is not None:
                grad[piece] = hidden.grad
        return grad

    def _head_piece(
        self,
        hidden: Tensor,
        dropout_seed: tuple[int, int] | None,
        rows: Tensor,
        piece: slice,
        report: Report,
        weigh: Weigh | None,
    ) -> None:
        logits = self._logits(hidden, dropout_seed)
        if SCORE in self.own:
            grad_scores = score_gradient(logits.detach().float(), piece, report, weigh)
            if weigh:
                logits.backward(grad_scores.to(logits.dtype))
            return
        logprobs = torch.log_softmax(logits.detach(), 1, dtype=torch.float32)
        chosen = logprobs.gather(1, rows)
        is_correct = chosen[:, :1] > best_other(logprobs, rows)
        probs = logprobs.exp_()
        # A CPU's log_softmax loses the smallest terms of a large vocabulary, and `sum` does not.
        totals = probs.sum(1, True)
        chosen -= totals.log()
        logsumexp = logits.detach().gather(1, rows[:, :1]) - chosen[:, :1]
        scores = Scores(chosen, logsumexp, is_correct)
        report(piece, scores)
        if weigh:
            weights, factor, shares = weigh(piece, scores)
            probs.mul_((weights if factor is None else weights * factor) / totals)
            probs.scatter_add_(1, rows, -weights.float() if shares is None else -weights * shares)
            root = torch.autograd.graph.get_gradient_edge(logits)
            grad_logits = probs.to(logits.dtype)
            del logits, logprobs, probs
            torch.autograd.backward([root], [grad_logits])


def _origin(batch: Batch, number: int, offset: int) -> tuple[int, int]:
    """The sequence and the start in it of a microbatch's document, which seed its dropout."""
    if batch.tree is None:
        return divmod(offset, batch.tokens.shape[1])
    return batch.origins[number][:2] if number < len(batch.origins) else (0, 0)  # the rounding


def _documents(batch: Batch) -> Iterator[tuple[int, Batch]]:
    """Each document as a batch of its own, with its offset among the microbatch's tokens."""
    assert not batch.shares, "A chain that runs alone would miss the prefix that it shares."
    sequences, seq_len = batch.tokens.shape
    lengths = batch.documents.lengths if batch.documents else [seq_len] * sequences
    for end, length in zip(accumulate(lengths), lengths, strict=True):
        tokens = batch.tokens.reshape(1, -1)[:, end - length : end]
        yield end - length, _alone(tokens, batch.dropout_seed)


def _alone(tokens: Tensor, dropout_seed: tuple[int, int] | None) -> Batch:
    positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
    return Batch(tokens, tokens, positions, dropout_seed=dropout_seed)
