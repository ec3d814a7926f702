"""PyTorch's fused optimizers, set up from the config."""

import torch
from torch import Tensor

from trainer.config.schema import OptimConfig


def basic_optimizer(params: list[Tensor], optim: OptimConfig) -> torch.optim.Optimizer:
    """Norms and biases do not decay."""
    parts = [([p for p in params if (p.dim() > 1) == decays], decays) for decays in (True, False)]
    return grouped_optimizer([part for part in parts if part[0]], optim)


def grouped_optimizer(
    parts: list[tuple[list[Tensor], bool]], optim: OptimConfig
) -> torch.optim.Optimizer:
    """Each list of parameters comes with whether it decays."""
    groups = [{"params": own, "weight_decay": optim.weight_decay * decays} for own, decays in parts]
    if optim.kind == "sgd":
        return torch.optim.SGD(groups, optim.lr, momentum=optim.betas[0], fused=True)
    betas = optim.betas[0], optim.betas[1]
    return torch.optim.AdamW(groups, optim.lr, betas, optim.eps, fused=True)


def create_state(optimizer: torch.optim.Optimizer) -> None:
    """Create the state before the first step, so that a checkpoint has somewhere to go."""
    for group in optimizer.param_groups:
        for param in group["params"]:
            state = optimizer.state[param]
            if isinstance(optimizer, torch.optim.AdamW):
                state["step"] = param.new_zeros(())
                state["exp_avg"], state["exp_avg_sq"] = (torch.zeros_like(param) for _ in range(2))
            elif group["momentum"]:
                state["momentum_buffer"] = torch.zeros_like(param)
