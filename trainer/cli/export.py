"""`stagewise export` writes a checkpoint as a Hugging Face model folder."""

from argparse import Namespace

from trainer.export.command import export


def execute(options: Namespace) -> int:
    export(options.source, options.out, options.merge, options.best)
    return 0
