"""The feed-forward half of a layer, as a mixture of experts."""

from functools import partial

from torch import Tensor

from trainer.backends.native.mlp import swiglu
from trainer.models.blocks.experts import ExpertsBlock
from trainer.nn.batch import Batch
from trainer.nn.grouped import GroupedLinear, Groups
from trainer.nn.linear import Linear, Projections, projections
from trainer.nn.mixture import mix, padding_of
from trainer.nn.residual import StreamUnit
from trainer.nn.routing import add_router_loss


class _Router(Linear):
    """It computes in fp32, but stashes its input as that comes."""

    def forward(self, x: Tensor) -> Tensor:
        return x.float() @ self.weight.float().T

    def input_gradient(self, grad: Tensor, onto: Tensor | None) -> Tensor:
        return (grad @ self.weight.float()).to(self.weight.dtype)

    def add_gradients(self, grad: Tensor, x: Tensor) -> None:
        super().add_gradients(grad, x.float())


class Experts(StreamUnit):
    block: ExpertsBlock

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        block = self.block
        context = self.context
        normed, x = self.branch(x)
        probs = Projections(context, [_Router(self.own["gate.weight"])])(normed)[0].softmax(1)
        choices = context.step.cache_for_recompute(
            lambda: probs.detach().topk(block.per_token).indices
        )
        context.step.record_routing(self.name, batch, choices)
        add_router_loss(context, self.name, batch, probs, choices)
        weights = probs.gather(1, choices)
        if block.normalize:
            weights = weights / weights.sum(1, keepdim=True)
        padding = padding_of(context, batch)
        y = mix(
            context,
            self.name,
            normed,
            choices,
            weights,
            block.experts,
            self._compute,
            padding=padding,
        )
        return x + self.dropout(y, batch)

    def _compute(self, rows: Tensor, groups: Groups) -> Tensor:
        linear = partial(GroupedLinear, groups)
        adapters = self.block.adapters
        up, down = (
            projections(
                self.context,
                {n: linear(self.own[f"{n}.weight"])},
                False,
                adapters,
                self.own,
                linear,
            )
            for n in ("gate_up_proj", "down_proj")
        )
        compiled = self.context.compiled and len(rows) > 1  # fewer would be compiled anew
        return down(*swiglu(up(rows), compiled, self.selective))[0]
