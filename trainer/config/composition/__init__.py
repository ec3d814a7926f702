"""The steps of `compose.py`, which work on flat values before there is a config."""
