"""PyTorch's fused optimizers, set up from the config."""

import torch
from torch import Tensor

from trainer.config.schema import OptimConfig


def basic_optimizer(params: list[Tensor], optim: OptimConfig) -> torch.optim.Optimizer:
    """Norms and biases do not decay."""
    groups = [
        {"params": [p for p in params if p.dim() > 1], "weight_decay": optim.weight_decay},
        {"params": [p for p in params if p.dim() <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    if optim.kind == "sgd":
        return torch.optim.SGD(groups, optim.lr, momentum=optim.betas[0], fused=True)
    betas = optim.betas[0], optim.betas[1]
    return torch.optim.AdamW(groups, optim.lr, betas, optim.eps, fused=True)
