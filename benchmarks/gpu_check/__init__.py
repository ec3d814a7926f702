"""`scripts/gpu-check`: all that one GPU can show, in one command."""
