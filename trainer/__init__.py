"""Stagewise: pipeline-parallel training, driven by config."""

__all__: list[str] = []
__version__ = "0.2.0"
