"""Muon: Nesterov momentum, orthogonalized for each matrix by a Newton-Schulz iteration.

Updates are scaled to the size of AdamW's (Liu et al., arXiv 2502.16982), so one learning rate and
one weight decay serve the matrices and the parameters that stay with AdamW.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from trainer.config.schema import OptimConfig
from trainer.optimizers import MatrixRule, ParamGroup, Update
from trainer.optimizers.adamw import AdamW

if TYPE_CHECKING:
    from torch import Tensor

# These are the defaults of torch.optim.Muon.
_ITERATIONS = 5
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_SMALLEST_NORM = 1e-7
_UPDATE_RMS = 0.2


class _Orthogonalized(MatrixRule):
    moments = ("momentum_buffer",)
    accesses = 16

    def directions(self, groups: Sequence[ParamGroup]) -> None:
        momentum = self.config.momentum
        for group in groups:
            average = group.moments["momentum_buffer"]
            average.lerp_(group.gradients, 1 - momentum)
            group.gradients.lerp_(average, momentum)

    def transform(self, directions: "Tensor") -> "Tensor":
        import torch

        _, rows, columns = directions.shape
        norms = torch.linalg.vector_norm(directions, dim=(1, 2), keepdim=True, dtype=torch.float32)
        x = torch.empty_like(directions)
        torch.div(directions, norms.clamp(min=_SMALLEST_NORM), out=x)
        a, b, c = _COEFFICIENTS
        # The last product applies the scale, so that it adds no rounding of its own.
        last_scale = _UPDATE_RMS * math.sqrt(max(rows, columns))
        for scale in [1.0] * (_ITERATIONS - 1) + [last_scale]:
            gram = x.mT @ x if rows > columns else x @ x.mT
            polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            factors = (x, polynomial) if rows > columns else (polynomial, x)
            x = torch.baddbmm(x, *factors, beta=a * scale, alpha=scale)
        return x

    def flops(self, rows: int, columns: int) -> float:
        short, long = sorted((rows, columns))
        return _ITERATIONS * (4.0 * long + 2.0 * short) * short**2

    def moved_values(self, rows: int, columns: int) -> float:
        return (3 + 5 * _ITERATIONS) * rows * columns + 5 * _ITERATIONS * min(rows, columns) ** 2

    def step(self, groups: Sequence[ParamGroup], update: Update) -> None:
        for group in groups:
            group.master.mul_(1 - update.lr * self.config.weight_decay * group.decays)
            group.master.add_(group.gradients, alpha=-update.lr)


class Muon(AdamW):
    name = "muon"

    def __init__(self, config: OptimConfig) -> None:
        super().__init__(config)
        self.matrix_rule = _Orthogonalized(config)


OPTIMIZER = Muon
