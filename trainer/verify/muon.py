"""Muon on one whole tensor, written plainly. It shares no code with the product."""

from collections.abc import Sequence

import torch
from torch import Tensor


def orthogonalized(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """The iteration of `torch.optim.Muon`, in any type, scaled to the size of AdamW's update."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if is_tall else matrix).to(dtype)
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return 0.2 * max(matrix.shape) ** 0.5 * (x.T if is_tall else x).float()


def muon_update(direction: Tensor, sizes: Sequence[int], dim: int, dtype: torch.dtype) -> Tensor:
    """Orthogonalize each expert alone, and each of the maps that take turns along `dim`."""
    if direction.dim() == 3:
        return torch.stack([muon_update(expert, sizes, dim, dtype) for expert in direction])
    length = direction.shape[dim]
    turn = [number for number, size in enumerate(sizes or [length]) for _ in range(size)]
    update = torch.empty_like(direction)
    for number in set(turn):
        own = [index for index in range(length) if turn[index % len(turn)] == number]
        indices = torch.tensor(own, device=direction.device)
        matrix = direction.index_select(dim, indices)
        update.index_copy_(dim, indices, orthogonalized(matrix, dtype))
    return update
