"""The library's whole model on one document at a time: the oracle of the self-check and `verify`.

It imports nothing from Stagewise. The weights stay on the host, and the batch's device holds those
of one layer at a time.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import count, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

# Seeds the generators, given a batch, a sequence in it, a document's start and a unit's name.
Seed = Callable[[Any, int, int, str], None]


class _TopK(TorchFunctionMode):
    """Hands each top-k of a router to `choose`, which returns the indices or None."""

    def __init__(self, choose: Callable[[Tensor, int], Tensor | None]) -> None:
        super().__init__()
        self._choose = choose

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.topk, Tensor.topk):
            scores = args[0]
            k = result.indices.shape[-1]
            if (indices := self._choose(scores, k)) is not None:
                return torch.return_types.topk((scores.gather(-1, indices), indices))
        return result


class WholeModel:
    """`model` needs no weights of its own. Adapters are added to the weights that they adapt."""

    def __init__(
        self, model: Any, layers: nn.ModuleList, seed: Seed, lora_scale: float = 0.0
    ) -> None:
        self._model = model.train()
        self._is_classifier = type(model).__name__.endswith("ForSequenceClassification")
        if self._is_classifier:  # it then scores a document's last input, which is its target
            model.config.get_text_config().pad_token_id = None
        self._seed = seed
        self._lora_scale = lora_scale
        self._names: dict[Tensor, str] = {}
        for path, tensor in model.state_dict(keep_vars=True).items():
            self._names.setdefault(tensor, path)
        self._slots = {
            module: [
                (slots, k, self._names.get(t))
                for slots in _stores(module)
                for k, t in slots.items()
            ]
            for module in model.modules()
        }
        self._outside = set(model.modules()) - set(layers.modules())
        self._weights: Mapping[str, Tensor] = {}
        self._place: tuple[Any, int, int]
        self._running_place: tuple[Any, int, int]
        self._rows = self._running_rows = torch.arange(0)  # the tokens' places in the global batch
        self.routing: Any = None
        self.recomputes = True
        self.hides_padding = False  # for a model whose results depend on a document's length
        for index, layer in enumerate(layers):
            vars(layer)["forward"] = partial(self._layer, index, layer, layer.forward)

    def follow(self, routing: Any, mixtures: Sequence[Sequence[Any]], with_loss: bool) -> None:
        """Let `routing` choose each layer's experts, and give it what the router's loss needs."""
        self.routing = routing
        for index, own in enumerate(mixtures):
            for mixture in own:
                name = f"layers.{index}"
                chooser = mixture.chooser
                vars(chooser)["forward"] = partial(self._route, name, chooser.forward)
                if with_loss:
                    self._watch_router(name, mixture)

    def drop_adapters_inputs(self, names: Iterable[str], rate: float, seq_len: int) -> None:
        """Apply dropout to the input of each adapter whose matrices are among `names`."""
        for owner in (name.removesuffix(".lora_a") for name in names if name.endswith(".lora_a")):
            hook = partial(self._with_dropout, owner, rate, seq_len)
            self._model.get_submodule(owner).register_forward_hook(hook)

    def _with_dropout(
        self, owner: str, rate: float, seq_len: int, module: nn.Module, args: Any, y: Tensor
    ) -> Tensor:
        """The module's weight includes the adapter, so only what dropout changes is added."""
        batch, sequence, start = self._running_place
        if batch.dropout_seed is None:
            return y
        x = args[0].float()
        start -= batch.origins[0].offset if batch.origins else 0
        mask = batch.stream_mask(seq_len, x.shape[-1], rate, owner)[sequence]
        mask = mask[start : start + x.shape[:-1].numel()].view_as(x)
        update = self._update(owner).to(x.device)
        change = x * mask / (1 - rate) - x
        return y + (change @ (update.T if isinstance(module, nn.Linear) else update)).to(y.dtype)

    def _route(self, name: str, forward: Any, *args: Any, **kwargs: Any) -> Any:
        def choose(scores: Tensor, k: int) -> Tensor | None:
            number = next(self._rankings)
            rows = self._running_rows
            if len(rows) not in (len(scores), scores.shape[:2].numel()):
                return None
            return self.routing.follow(f"{name}.{number}", scores, k, rows)

        with _TopK(choose):
            return forward(*args, **kwargs)

    def _watch_router(self, name: str, mixture: Any) -> None:
        logits: list[Tensor] = []

        def routed(router: Any, args: Any, result: Any) -> None:
            logits[:] = [mixture.logits(result)]

        def called(experts: Any, args: Any, named: Any) -> None:
            probs = logits.pop().float().softmax(1)
            choices = named.get("top_k_index", *args[1:2])
            self.routing.note(name, probs, choices, self._running_rows)

        mixture.router.register_forward_hook(routed)
        mixture.experts.register_forward_pre_hook(called, with_kwargs=True)

    def logprobs(self, weights: Mapping[str, Tensor], batch: Any) -> Tensor:
        """The labels' log-probabilities end to end, with 0 where a token has no label."""
        return self.scores(weights, batch)[:, 0].contiguous()

    def scores(self, weights: Mapping[str, Tensor], batch: Any) -> Tensor:
        """The same, with the logits' logsumexp in a second column."""
        self._weights = weights
        documents = []
        offset = batch.origins[0].offset if batch.origins else 0  # of a document that runs alone
        self._install(self._outside, batch.tokens.device)
        # The last document comes first, so that anything that a call leaves behind shows.
        for sequence, positions in reversed(list(enumerate(batch.positions.tolist()))):
            starts = [place for place, position in enumerate(positions) if not position]
            for start, stop in reversed(list(pairwise([*starts, len(positions)]))):
                self._place = batch, sequence, offset + start
                if self.routing:
                    self._rows = self.routing.rows(batch)[sequence, start:stop]
                self._seed(*self._place, "embedding")
                tokens, labels = (t[sequence, start:stop] for t in (batch.tokens, batch.labels))
                inputs = {"input_ids": tokens[None]}
                if self.hides_padding and not batch.origins:
                    inputs["position_ids"] = _positions_without_padding(tokens, labels)[None]
                logits = self._model(**inputs, use_cache=False).logits[0]
                if self._is_classifier:
                    scores = nn.functional.pad(logits.float(), (0, 1))
                else:
                    logits = logits.float()
                    if hasattr(batch, "pick"):
                        chosen = batch.pick(slice(start, stop), logits[None])[0]
                    else:
                        chosen = logits.gather(1, labels[:, None].clamp(min=0))
                    logsumexp = logits.logsumexp(1, True)  # more exact than log_softmax
                    scores = torch.cat([chosen - logsumexp, logsumexp], 1)
                documents.append(scores.where(labels[:, None] >= 0, 0).cpu())
        return torch.cat(documents[::-1])

    def _layer(self, index: int, layer: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
        place = self._place
        rows = self._rows

        def run(*args: Any, **kwargs: Any) -> Any:
            self._running_place = place
            self._running_rows = rows
            self._rankings = count()
            self._install(set(layer.modules()), place[0].tokens.device)
            self._seed(*place, f"layers.{index}")
            try:
                return forward(*args, **kwargs)
            finally:
                self._install(set(layer.modules()), None)

        if not self.recomputes:
            return run(*args, **kwargs)
        return checkpoint(partial(run, **kwargs), *args, use_reentrant=False)

    def _install(self, modules: set[nn.Module], device: torch.device | None) -> None:
        """Give the modules their weights on a device, or take them away again."""
        moved: dict[str, Tensor] = {}
        for module in modules:
            for slots, key, name in self._slots[module]:
                if name is None or name not in self._weights:
                    if device and slots[key] is not None and not slots[key].is_meta:
                        slots[key] = slots[key].to(device)
                elif device is None:
                    slots[key] = self._weights[name]
                else:
                    if name not in moved:
                        moved[name] = self._adapted(name).to(device)
                    slots[key] = moved[name]

    def _adapted(self, name: str) -> Tensor:
        weight = self._weights[name]
        owner = name.removesuffix(".weight")
        if f"{owner}.lora_a" not in self._weights:
            return weight
        return (weight + self._update(owner)).to(weight.dtype)

    def _update(self, owner: str) -> Tensor:
        a, b = (self._weights[f"{owner}.lora_{letter}"].float() for letter in "ab")
        return b @ a * self._lora_scale


def _positions_without_padding(tokens: Tensor, labels: Tensor) -> Tensor:
    """A document ends with its last target, or its last token that is not 0."""
    positions = torch.arange(len(tokens), device=tokens.device)
    ends = torch.cat([positions[:1], positions[tokens != 0], positions[labels >= 0] + 1])
    return positions * (positions <= ends.max())


def _stores(module: nn.Module) -> list[dict[str, Any]]:
    return [module._parameters, module._buffers]
