"""The activation bytes of each unit on one rank. These formulas mirror `trainer.models`."""

from dataclasses import dataclass

from trainer.models.architecture import Architecture
from trainer.models.native import is_adapter
from trainer.models.units import ModelSpec, Recompute, UnitSpec

_LOGITS_AT_ONCE = 2**26
FLASH_HEAD_SIZES = range(8, 257, 8)


@dataclass(frozen=True)
class Microbatch:
    sequences: int
    seq_len: int
    value_bytes: int  # 4 in fp32, 2 in bf16
    tp: int = 1
    sequence_parallel: bool = False
    cuda: bool = False

    @property
    def tokens(self) -> int:
        return self.sequences * self.seq_len

    @property
    def local_tokens(self) -> int:
        """The tokens of the residual stream that one rank holds."""
        return self.tokens // self.tp if self.sequence_parallel else self.tokens

    def boundary_bytes(self, model: ModelSpec) -> int:
        return self.local_tokens * model.hidden * self.value_bytes


@dataclass(frozen=True)
class Footprint:
    stash: float  # from F until I or B, the unit's input included
    pending: float  # from I until W
    workspace: float  # on top of the stash, while the unit's forward or backward runs


def head_piece(tokens: int, local_vocab: int) -> int:
    """How many tokens' logits the head holds at once."""
    pieces = max(2, -(-tokens * local_vocab // _LOGITS_AT_ONCE))
    return -(-tokens // pieces)


def footprint(model: ModelSpec, unit: UnitSpec, batch: Microbatch, mode: Recompute) -> Footprint:
    """Under `full` a segment (see `ModelSpec.segments`) stashes one input, and while its backward
    runs it also holds what its units stash under `none`. Embedding and head never recompute."""
    boundary = batch.boundary_bytes(model)
    if model.architecture is None:
        kept = unit.kept_values * batch.tokens * batch.value_bytes
        plain = Footprint(kept, kept, kept / 2 + boundary)
    elif unit.kind == "embedding":
        mask = boundary / batch.value_bytes if model.architecture.dropout else 0
        # The table's gradient needs that of every token, which it copies to fp32.
        values, trains = batch.tokens * model.hidden, unit.params[0].trainable
        workspace = values * (batch.value_bytes + (4 if trains else batch.value_bytes))
        plain = Footprint(mask, values * batch.value_bytes * trains, workspace)
    elif unit.kind == "head":
        vocab = -(-model.architecture.vocab // batch.tp)
        piece = head_piece(batch.tokens, vocab)
        logits = piece * vocab * (4 if batch.value_bytes == 4 else 6)
        # A CPU rounds the weight gradient to bf16 before it adds it to the accumulator.
        rounded = vocab * model.hidden * 2 if batch.value_bytes == 2 and not batch.cuda else 0
        rows = batch.tokens * (1 + batch.sequence_parallel) + piece  # of inputs and gradients
        plain = Footprint(
            2 * boundary, 0, logits + rounded + rows * model.hidden * batch.value_bytes
        )
    else:
        plain = _half(model.architecture, unit, batch, boundary, mode == "selective")
    if mode == "full" and unit.kind not in ("embedding", "head"):
        return Footprint(boundary, plain.pending, plain.workspace)
    return plain


def statistics_bytes(model: ModelSpec, unit: UnitSpec, batch: Microbatch) -> int:
    """The fp32 values that a norm keeps per token, and fused attention per token and head."""
    shape = model.architecture
    if shape is None or shape.attention == "unfused":  # beside stored scores they are nothing
        return 0
    heads = shape.heads // batch.tp * (unit.kind == "attention") * (1 + 2 * shape.qk_norm)
    return 4 * (2 * batch.local_tokens + heads * batch.tokens)


def _half(
    shape: Architecture, unit: UnitSpec, batch: Microbatch, boundary: int, selective: bool
) -> Footprint:
    column = batch.tokens * batch.value_bytes  # one feature of every token
    trained = [p.name.split(".")[-2] for p in unit.params if p.trainable]
    trains_row = any(name in ("o_proj", "down_proj") for name in trained)
    trains_column = any(name not in ("o_proj", "down_proj") for name in trained)
    adapters = column * sum(
        p.shape[0] for p in unit.params if is_adapter(p.name) and p.name[-1] == "a"
    )
    normed = boundary * trains_column
    scores = 0.0
    if unit.kind == "attention":
        inner = column * shape.heads // batch.tp * shape.head_dim
        keys = column * max(1, shape.kv_heads // batch.tp) * shape.head_dim
        wide = inner + 2 * keys
        kept = wide + inner + (inner + keys) * shape.qk_norm
        flash = batch.value_bytes == 2 and shape.head_dim in FLASH_HEAD_SIZES
        if shape.attention == "fused" and batch.cuda and not flash:
            kept += 2 * (inner - keys)  # the other kernel needs a key and value for each query head
        if shape.attention == "unfused":
            # Dropout would also keep the scores' mask and their dropped copy.
            dropped = batch.value_bytes + 1 if shape.attention_dropout else 0
            per_score = batch.value_bytes + dropped
            scores = shape.heads // batch.tp * batch.tokens * batch.seq_len * per_score
        cheap = scores or normed
    else:
        inner = column * -(-shape.mlp // batch.tp)
        wide = inner * (2 if shape.gated else 1)
        kept = wide + inner * trains_row
        cheap = 0 if shape.attention == "unfused" else normed + inner * trains_row
    mask = boundary / batch.value_bytes if shape.dropout else 0
    stash = boundary + normed + kept + scores + mask + adapters
    pending = (normed + wide) * trains_column + (inner + column * shape.hidden) * trains_row
    workspace = 2 * column * shape.hidden + wide + 2 * scores
    if selective:
        return Footprint(stash - cheap, pending + 2 * adapters, workspace + cheap)
    return Footprint(stash, pending + 2 * adapters, workspace)
