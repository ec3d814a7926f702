"""Computes the experts of the library's layers with Stagewise's dispatch and grouped products."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from trainer.backends.transformers.mixtures import Mixture
from trainer.models.blocks.library import LibraryModel
from trainer.models.blocks.residual import Adapters
from trainer.nn.batch import Batch
from trainer.nn.grouped import GroupedLinear, Groups
from trainer.nn.linear import projections
from trainer.nn.mixture import mix, padding_of
from trainer.nn.routing import add_load, add_router_loss
from trainer.nn.unit import RankContext

_NAME = "stagewise"


def call_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The library's way in. Like any torch function, it is handed to the active mode."""
    arguments = module, hidden_states, top_k_index, top_k_weights
    return handle_torch_function(call_experts, (hidden_states,), *arguments)


ALL_EXPERTS_FUNCTIONS.register(_NAME, call_experts)


class SparseLayer:
    """The mixtures of one layer. The model's own code chooses the experts, and this runs them.

    `params` holds the layer's parameters under their names within it, and `names` their global
    names.
    """

    def __init__(
        self,
        name: str,
        model: LibraryModel,
        context: RankContext,
        mixtures: list[Mixture],
        params: Mapping[str, Tensor],
        names: Mapping[str, str],
    ) -> None:
        self._name = name
        self._model = model
        self._context = context
        self._params = params
        self._mixtures = {mixture.experts: mixture for mixture in mixtures}
        self._names = names
        self._biases = [path for path in model.routing_biases if path in params]
        self.routing = False  # whether a module that routes tokens is running
        self._forget()
        for mixture in mixtures:
            mixture.experts.config._experts_implementation = _NAME
            chooser = mixture.chooser
            vars(chooser)["forward"] = partial(self._route, chooser.forward)
            if model.router_loss and mixture.router:
                mixture.router.register_forward_hook(partial(self._note_logits, mixture))

    def _forget(self) -> None:
        self._logits: list[Tensor] = []
        self._choices: list[Tensor] = []
        self._rankings: dict[int, list[Tensor]] = defaultdict(list)
        self._latest: dict[int, Tensor] = {}  # the indices of the last top-k of each width
        self._biased: dict[str, list[Tensor]] = defaultdict(list)  # by the path of their bias

    def begin_call(self, batch: Batch, offset: int, tokens: int) -> None:
        """A microbatch is one call of the layer, or one for each document."""
        self._tokens = tokens
        self._ranked = 0
        self._padding = padding_of(self._context, batch)[offset : offset + tokens]
        self._empty_calls: list[Callable[[], Tensor]] = []

    def _route(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.routing = True
        try:
            return forward(*args, **kwargs)
        finally:
            self.routing = False

    def _note_logits(self, mixture: Mixture, router: Any, args: Any, result: Any) -> None:
        self._logits.append(mixture.logits(result))

    def top_k(self, input: Tensor, k: int, dim: int = -1, **options: Any) -> Any:
        """A recomputation keeps the first choice, since the rows were sent accordingly."""
        indices = self._context.step.cache_for_recompute(
            lambda: input.detach().topk(k, dim, **options).indices
        )
        if self._tokens in (len(indices), indices.shape[:2].numel()):
            self._rankings[self._ranked].append(indices.reshape(self._tokens, -1))
        self._ranked += 1
        self._latest[input.shape[dim]] = indices
        return torch.return_types.topk((input.gather(dim, indices), indices))

    def experts(self, module: Any, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        context = self._context
        count = len(module.down_proj) * self._context.ep.size
        compute = partial(self.compute, self._mixtures[module])
        finish = module._apply_post_expert_norm if module.has_post_expert_norm else None

        def run(x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
            padding = self._padding[: len(x)]
            return mix(
                context, self._name, x, choices, weights, count, compute, finish, padding=padding
            )

        rows = x.to(context.dtype)
        none = rows.new_empty(0, x.shape[1], requires_grad=rows.requires_grad)
        self._empty_calls.append(partial(run, none, choices[:0], weights.new_empty(0)))
        self._choices.append(choices)
        # `choices` may differ from the ranking, as where some experts only pass their input on.
        for path in filter(self._mixtures[module].holds, self._biases):
            ranked = self._latest[self._params[path].numel()]
            self._biased[path].append(ranked.reshape(len(x), -1))
        return run(rows, choices.long(), weights).to(x.dtype)

    def compute(self, mixture: Mixture, rows: Tensor, groups: Groups) -> Tensor:
        module = mixture.experts
        (up, down) = mixture.projections
        activate = module._apply_gate if module.has_gate else module.act_fn
        inner = activate(self._project(mixture, up, rows, groups))
        return self._project(mixture, down, inner.to(rows.dtype), groups)

    def _project(self, mixture: Mixture, name: str, rows: Tensor, groups: Groups) -> Tensor:
        module = mixture.experts
        path = f"{mixture.path}.{name}"
        linear = partial(GroupedLinear, groups, transposed=module.is_transposed)
        base = linear(getattr(module, name), getattr(module, f"{name}_bias", None))
        params = self._params
        targets = ((path, path),) if f"{path}.lora_a" in params else ()
        adapters = Adapters(scale=self._model.lora_scale, targets=targets)
        return projections(self._context, {path: base}, False, adapters, params, linear)(rows)[0]

    def end_microbatch(self, batch: Batch, calls: int) -> list[Tensor]:
        """Report the routing, and serve the ranks that have more documents than these `calls`.

        The results have no rows. The layer's output must include them, so that the backward repeats
        their exchanges too.
        """
        context = self._context
        is_one_call = self._model.is_one_call(batch.tree is not None)
        missing = batch.max_documents - calls if context.ep.size > 1 and not is_one_call else 0
        served = [call() for _ in range(missing) for call in self._empty_calls]
        for number, parts in self._rankings.items() if context.step.choices is not None else ():
            context.step.record_routing(f"{self._name}.{number}", batch, torch.cat(parts))
        for path, parts in self._biased.items():
            experts = self._params[path].numel()
            add_load(context, batch, self._names[path], torch.cat(parts), experts)
        if self._logits:
            probs = torch.cat(self._logits).softmax(1, dtype=torch.float32)
            add_router_loss(context, self._name, batch, probs, torch.cat(self._choices))
        self._forget()
        return served
