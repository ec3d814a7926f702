"""`stagewise report` explains a run, or compares runs or a sweep."""

from argparse import Namespace

from trainer.report.command import report


def execute(options: Namespace) -> int:
    return report(options.dirs, options.json)
