"""`stagewise plan` shows the plan that training would make, and starts no rank."""

import contextlib
import sys
from argparse import Namespace

from trainer import console
from trainer.config.request import Request
from trainer.garbage import collection_skipped
from trainer.launch.cluster import hosts
from trainer.planning.planner import DoesNotFit
from trainer.training.preflight import plan_ahead


def execute(request: Request, options: Namespace) -> int:
    if request.is_sweep():
        from trainer.launch.sweeps.multirun_plan import plan_sweep

        return plan_sweep(request, options.json)
    return _plan_one(request, options)


@collection_skipped()
def _plan_one(request: Request, options: Namespace) -> int:
    config = request.compose()
    try:
        with contextlib.redirect_stdout(sys.stderr):  # a user's own model may print
            plan, model = plan_ahead(config, hosts.devices(config), hosts.hosts(config))
    except DoesNotFit as refusal:
        if options.json and refusal.plan:
            console.say_json(refusal.plan.to_json())
        raise
    if options.json:
        console.say_json(plan.to_json())
    else:
        from trainer.report.plan import show_plan

        show_plan(plan, model, sys.stdout, hosts.hosts(config))
        is_open = config.model.pretrained and config.lora.rank and config.lora.also_train is None
        if is_open and not any(table.trainable for table in model.tables):
            console.say(
                "This plan leaves the token tables frozen. If `stagewise prepare` finds that the "
                "data needs them trained, plan again with the lora.also_train that it names."
            )
    return 0
