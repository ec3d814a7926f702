"""A planned layout with another lead. GPU tests use it, and so it must not need Hypothesis."""

from dataclasses import replace

from trainer.schedule.registry import resized
from trainer.schedule.transfers import programs


def with_lead(layout, lead):
    """The layout with its schedule's plain order at another lead."""
    schedule = resized(replace(layout.schedule, lead=lead), layout.schedule.microbatches)
    derived = programs(schedule, layout.chunk_costs, layout.transfer_s or 0.0)
    return replace(layout, schedule=schedule, programs=derived)
