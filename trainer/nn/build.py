"""Moved."""

from trainer.backends.build import rank_context
from trainer.nn.unit import lone_context

__all__ = ["lone_context", "rank_context"]
