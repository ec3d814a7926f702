"""Reads several answers to one prompt as an example: a preference pair, or a group of rollouts."""
