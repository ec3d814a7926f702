"""Every model in plain PyTorch: the oracle of `verify` and of the tests.

It imports nothing from Stagewise. It is given the architecture as a mapping, and learns from the
parameters' names what each unit holds. A batch brings tokens, labels, positions and dropout masks.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_TOKENS_AT_ONCE = 1024  # whose scores or logits exist together
_NO_LABEL = -100

PlainUnit = Callable[[Tensor, dict[str, Tensor], Any], Tensor]


class Ranking(NamedTuple):
    """One top-k of a router."""

    scores: Tensor
    shortfall: float  # how far the scores that were chosen lie from the highest
    load: Tensor  # how many tokens chose each score


class Routing:
    """Makes the routers follow given choices, and computes their loss.

    Rounding may turn a near tie either way, and all that follows would then differ. So the oracle
    takes the mesh's choices, and notes how far from its own scores each of them is. Padding is
    not judged: it reaches no loss, so the mesh may compute anything for it.

    `choices` has a row for each token of the global batch. Tokens are named by their row.
    A batch with `origins` is one document alone, which has no padding.
    """

    def __init__(self) -> None:
        self.choices: Mapping[str, Tensor] = {}
        self.stride = 0  # the rows from one sequence to the next, if more than a batch's width
        self.rankings: dict[tuple[str, int], Ranking] = {}
        self._routed: dict[tuple[str, int], tuple[Tensor, Tensor, Tensor]] = {}
        self._sequences: list[Tensor] = []  # the rows of each, without its padding

    def begin(self, batch: Any) -> None:
        """Start a microbatch. Padding is the zeros at a sequence's end, or all of a sequence that
        has no target."""
        self._routed = {}
        self._sequences = []
        for rows, ids, labels in zip(self.rows(batch), batch.tokens, batch.labels, strict=True):
            if batch.origins:
                self._sequences.append(rows)
            elif (labels != _NO_LABEL).any():
                length = int(((ids != 0) | (labels != _NO_LABEL)).nonzero().max()) + 1
                self._sequences.append(rows[:length])

    def rows(self, batch: Any) -> Tensor:
        """Name a batch's tokens."""
        count, width = batch.tokens.shape
        sequences = torch.tensor([batch.global_index(n) for n in range(count)])
        offset = batch.origins[0].offset if batch.origins else 0
        return sequences[:, None] * max(self.stride, width) + offset + torch.arange(width)

    def follow(self, name: str, scores: Tensor, k: int, tokens: Tensor) -> Tensor:
        """The indices for the top `k` along the last dimension. `tokens` is on the host."""
        best = scores.detach().float().topk(k)
        if name not in self.choices:
            return best.indices
        indices = self.choices[name][tokens].view_as(best.indices).to(scores.device)
        chosen = scores.detach().float().gather(-1, indices).sort(descending=True).values
        gaps = torch.where(chosen == best.values, 0, best.values - chosen).abs()
        judged = torch.isin(tokens, torch.cat([tokens[:0], *self._sequences]))
        if judged.any():
            made = indices.cpu().reshape(len(tokens), -1)[judged]
            self.rankings[name, int(tokens[0])] = Ranking(
                scores.detach().float().cpu().reshape(len(tokens), -1)[judged],
                gaps.cpu().reshape(len(tokens), -1)[judged].max().item(),
                made.flatten().bincount(minlength=scores.shape[-1]),
            )
        return indices

    def note(self, layer: str, probs: Tensor, indices: Tensor, tokens: Tensor) -> None:
        """Take a router's (tokens, experts) probabilities and its choices, for `loss`."""
        self._routed[layer, int(tokens[0])] = probs.float().cpu(), indices.cpu(), tokens

    def loss(self) -> Tensor:
        """The sum over the microbatch's sequences and over the layers."""
        total = torch.zeros(())
        for layer in dict.fromkeys(layer for layer, _ in self._routed):
            parts = [part for (name, _), part in self._routed.items() if name == layer]
            probs, indices, tokens = (torch.cat(each) for each in zip(*parts, strict=True))
            for rows in self._sequences:
                own = torch.isin(tokens, rows)
                often = indices[own].flatten().bincount(minlength=probs.shape[1]) / len(rows)
                total = total + probs.shape[1] * (often * probs[own].mean(0)).sum()
        return total


class PlainModel:
    """The weights and the hidden states between units stay on the host. The batch's device holds
    one unit at a time, so a model that is spread over many devices can be checked on one.

    Each unit comes with the global names of its parameters.
    """

    def __init__(self, units: Sequence[tuple[PlainUnit, Sequence[str]]]) -> None:
        self._units = units

    def __call__(self, weights: Mapping[str, Tensor], batch: Any) -> Tensor:
        """The scores that `Oracle.forward` gives, or the loss of a head that computes its own."""
        x = batch.tokens
        for unit in self.units(weights):
            x = _recomputed(unit, x, batch)
        return x.flatten()

    def units(self, weights: Mapping[str, Tensor]) -> list[Callable[[Tensor, Any], Tensor]]:
        dtype = next(iter(weights.values())).dtype

        def run(unit: PlainUnit, names: Sequence[str], x: Tensor, batch: Any) -> Tensor:
            device = batch.tokens.device
            x = x.to(device, dtype) if x.is_floating_point() else x
            return unit(x, {name: weights[name].to(device) for name in names}, batch).cpu()

        return [partial(run, unit, names) for unit, names in self._units]


def _recomputed(function: Callable[..., Tensor], *args: object) -> Tensor:
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False)


def _in_pieces(function: Callable[[slice], Tensor], seq_len: int) -> list[Tensor]:
    """Apply `function` to runs of positions, keeping nothing of one run while the next is done."""
    if seq_len <= _TOKENS_AT_ONCE:
        return [function(slice(None))]
    starts = range(0, seq_len, _TOKENS_AT_ONCE)
    return [_recomputed(function, slice(start, start + _TOKENS_AT_ONCE)) for start in starts]


def users_unit(module: nn.Module, x: Tensor, weights: dict[str, Tensor], batch: Any) -> Tensor:
    given = dict(zip(dict(module.named_parameters()), weights.values(), strict=True))
    given |= {name: buffer.to(x.device) for name, buffer in module.named_buffers()}
    return torch.func.functional_call(module, given, (x, batch))


def emulated_unit(hidden: int, x: Tensor, weights: dict[str, Tensor], batch: Any) -> Tensor:
    if not x.is_floating_point():
        return (x % 256 / 256)[..., None].expand(*x.shape, hidden)
    if weights:
        return x + x * next(iter(weights.values()))
    return (x.float().mean(-1) - batch.labels % 256 / 256) ** 2 * (batch.labels != _NO_LABEL)


def dropped(x: Tensor, batch: Any, seq_len: int, rate: float, name: str) -> Tensor:
    if not rate or batch.dropout_seed is None:
        return x
    return x * batch.stream_mask(seq_len, x.shape[2], rate, name) / (1 - rate)


class TransformerUnit:
    def __init__(
        self,
        name: str,
        architecture: Mapping[str, Any],
        lora_scale: float,
        routing: Routing,
        seq_len: int,
        lora_dropout: float = 0.0,
    ) -> None:
        self.lora_dropout = lora_dropout
        self.seq_len = seq_len
        self.routing = routing
        self.name = name
        self.architecture = architecture
        self.lora_scale = lora_scale

    def __call__(self, x: Tensor, weights: dict[str, Tensor], batch: Any) -> Tensor:
        own = {name.removeprefix(f"{self.name}."): value for name, value in weights.items()}
        if self.name == "embedding":
            x = F.embedding(x, own["weight"], self.architecture["padding_token"])
            if "positions" in own:
                x = x + F.embedding(batch.positions, own["positions"])
            return self.dropout(x, batch)
        normed = self.norm(own, "norm", x)
        if "score.weight" in own:  # a reward model's score stands for the log-probability
            score = F.linear(normed, own["score.weight"]).float()
            return F.pad(score, (0, 1)).where(batch.labels[..., None] != _NO_LABEL, 0)
        if self.name == "head":
            return self.scores(normed, own.get("weight", own.get("embedding.weight")), batch)
        if "gate.weight" in own:
            return x + self.dropout(self.mixture(own, normed, batch), batch)
        inner = self.attend if "q_proj.weight" in own else self.mlp
        return x + self.dropout(inner(own, normed, batch), batch)

    def scores(self, x: Tensor, table: Any, batch: Any) -> Tensor:
        def of(piece: slice) -> Tensor:
            logits = F.linear(x[:, piece], table).float()
            labels = batch.labels[:, piece, None]
            if hasattr(batch, "pick"):
                chosen = batch.pick(piece, logits)
            else:
                chosen = logits.gather(-1, labels.clamp(min=0))
            # On a CPU, log_softmax would lose the smallest terms of a large vocabulary.
            logsumexp = logits.logsumexp(-1, True)
            return torch.cat([chosen - logsumexp, logsumexp], -1).where(labels != _NO_LABEL, 0)

        return torch.cat(_in_pieces(of, x.shape[1]), 1)

    def dropout(self, x: Tensor, batch: Any) -> Tensor:
        return dropped(x, batch, self.seq_len, self.architecture["dropout"], self.name)

    def norm(self, own: dict[str, Tensor], name: str, x: Tensor) -> Tensor:
        weight = own[f"{name}.weight"]
        eps = self.architecture["norm_eps"]
        if f"{name}.bias" in own:
            return F.layer_norm(x, weight.shape, weight, own[f"{name}.bias"], eps)
        return F.rms_norm(x, weight.shape, weight, eps)

    def linear(self, own: dict[str, Tensor], batch: Any, name: str, x: Tensor) -> Tensor:
        y = F.linear(x, own[f"{name}.weight"], own.get(f"{name}.bias"))
        if f"{name}.lora_b" not in own:
            return y
        first = f"{name}.lora_a" if f"{name}.lora_a" in own else "c_attn.lora_a"
        x = dropped(x, batch, self.seq_len, self.lora_dropout, f"{self.name}.{first}")
        return y + F.linear(F.linear(x, own[first]), own[f"{name}.lora_b"]) * self.lora_scale

    def mlp(self, own: dict[str, Tensor], x: Tensor, batch: Any) -> Tensor:
        linear = partial(self.linear, own, batch)
        if "gate_proj.weight" in own:
            return linear("down_proj", F.silu(linear("gate_proj", x)) * linear("up_proj", x))
        return linear("down_proj", F.gelu(linear("up_proj", x), approximate="tanh"))

    def mixture(self, own: dict[str, Tensor], x: Tensor, batch: Any) -> Tensor:
        rows = x.flatten(0, 1)
        tokens = self.routing.rows(batch).flatten()
        logits = F.linear(rows.float(), own["gate.weight"].float())
        k = self.architecture["experts_per_token"]
        probs = logits.softmax(1)
        chosen = self.routing.follow(self.name, logits, k, tokens)
        self.routing.note(self.name, probs, chosen, tokens)
        weights = probs.gather(1, chosen)
        y = torch.zeros_like(rows, dtype=torch.float32)
        if self.architecture["normalize_choices"]:
            weights = weights / weights.sum(1, keepdim=True)
        stacks = {name: stack.unbind() for name, stack in own.items() if stack.dim() == 3}
        for expert in range(probs.shape[1]):
            one = {name: stack[expert] for name, stack in stacks.items()}
            token, slot = (chosen == expert).nonzero(as_tuple=True)
            gate, up = self.linear(one, batch, "gate_up_proj", rows[token]).chunk(2, 1)
            result = self.linear(one, batch, "down_proj", F.silu(gate) * up)
            y = y.index_add(0, token, result * weights[token, slot, None])
        return y.to(x.dtype).view_as(x)

    def attend(self, own: dict[str, Tensor], x: Tensor, batch: Any) -> Tensor:
        heads = (-1, self.architecture["head_dim"])
        index = torch.arange(x.shape[1], device=x.device)
        q, k, v = (
            self.linear(own, batch, f"{name}_proj", x).unflatten(-1, heads) for name in "qkv"
        )
        if "q_norm.weight" in own:
            q = self.norm(own, "q_norm", q)
            k = self.norm(own, "k_norm", k)
        if not self.architecture["positions"]:
            q = self.rotate(q, batch.positions)
            k = self.rotate(k, batch.positions)
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))

        def of(queries: slice) -> Tensor:
            back = index[queries, None] - index  # how far each key lies before each query
            mask = (back >= 0) & (back < (self.architecture["sliding_window"] or len(index)))
            mask = mask & (back <= batch.positions[:, None, queries, None])
            return F.scaled_dot_product_attention(q[:, :, queries], k, v, mask, enable_gqa=True)

        y = torch.cat(_in_pieces(of, x.shape[1]), 2)
        return self.linear(own, batch, "o_proj", y.transpose(1, 2).flatten(2))

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        scaling = self.architecture["rope_scaling"] or {"amplitude": 1.0}
        frequencies = torch.tensor([self.frequency(n) for n in range(x.shape[-1] // 2)])
        angles = positions[..., None, None] * frequencies.to(x.device)
        cos, sin = ((t * scaling["amplitude"]).to(x.dtype) for t in (angles.cos(), angles.sin()))
        low, high = x.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    def frequency(self, n: int) -> float:
        theta = self.architecture["rope_theta"]
        size = self.architecture["head_dim"]
        frequency = theta ** (-2 * n / size)
        kept = 0.0
        if not (scaling := self.architecture["rope_scaling"]):
            return frequency
        most_turns = scaling["original_positions"] / math.tau
        low = scaling["low_turns"]
        high = scaling["high_turns"]
        if scaling["kind"] == "llama3":
            kept = (most_turns * frequency - low) / (high - low)
        elif scaling["kind"] == "yarn":
            start, end = (size / 2 * math.log(most_turns / turns, theta) for turns in (high, low))
            start, end = (
                (math.floor(start), math.ceil(end)) if scaling["truncate"] else (start, end)
            )
            start = max(0, start)
            end = min(size - 1, end)
            kept = 1 - (n - start) / (end - start) if end != start else n <= start
        kept = min(1.0, max(0.0, kept))
        return frequency * (kept + (1 - kept) / scaling["factor"])
