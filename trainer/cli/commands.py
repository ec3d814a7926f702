"""The commands that take a config: train, plan, verify, doctor and prepare."""

import contextlib
import json
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from trainer import console
from trainer.config.request import Request
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.launch import hosts, place


def execute(command: str, request: Request, as_json: bool, save: Path | None = None) -> int:
    if request.is_sweep():
        return _sweep(command, request, as_json)
    if command == "doctor":
        from trainer.launch.doctor import doctor

        return doctor(request, as_json, save)
    config = request.compose()
    if command == "plan":
        return _plan(config, as_json)
    if command == "prepare":
        return _prepare(config)
    if command == "verify":
        return _verify(config, "verify-json" if as_json else "verify")
    return _start(config, "train")


def _sweep(command: str, request: Request, as_json: bool) -> int:
    if command not in ("train", "plan"):
        raise InputError(f"-m goes with training and with plan. Run {command} once for each job.")
    if outside := place.detect():
        raise InputError(
            f"Under {outside.launcher}, every rank would run the sweep by itself. Start it "
            f"directly, and it launches each job's ranks: stagewise -m {request.typed()}\n"
            "On a cluster, add launcher.hostfile=FILE or launcher=slurm."
        )
    if command == "plan":
        from trainer.launch.multirun_plan import plan_sweep

        return plan_sweep(request, as_json)
    from trainer.launch.multirun import sweep

    return sweep(request)


def _start(config: Config, task: str) -> int:
    if place.detect():
        from trainer.launch import outside

        return outside.run(config, task)
    from trainer.training.preflight import launchable

    config = launchable(config, hosts.devices(config))

    from trainer.launch.start import start

    return start(config, task)


def _verify(config: Config, task: str) -> int:
    """The folder holds only logs. Unless it is named, it stays only if they may tell something."""
    if config.launcher.kind == "slurm":
        raise InputError(
            "launcher=slurm returns once a job is queued, so it cannot give verify's verdict. "
            "Drop the launcher's keys, and use `srun stagewise verify ...`."
        )
    if config.run.dir or config.launcher.kind != "local" or place.detect():
        return _start(config, task)
    folder, status = tempfile.mkdtemp(prefix="stagewise-verify-"), 0
    try:
        status = _start(replace(config, run=replace(config.run, dir=folder)), task)
        return status
    finally:
        if status != 1:
            shutil.rmtree(folder, ignore_errors=True)


def _plan(config: Config, as_json: bool) -> int:
    from trainer.planning.planner import DoesNotFit
    from trainer.training.preflight import plan_ahead

    try:
        with contextlib.redirect_stdout(sys.stderr):  # a user's own model may print
            plan, model = plan_ahead(config, hosts.devices(config))
    except DoesNotFit as refusal:
        if as_json and refusal.plan:
            print(json.dumps(refusal.plan.to_json(), indent=2))
        raise
    if as_json:
        print(json.dumps(plan.to_json(), indent=2))
    else:
        from trainer.report.plan import show_plan

        show_plan(plan, model, sys.stdout, hosts.hosts(config))
    return 0


def _prepare(config: Config) -> int:
    """Needs no mesh, so it also runs on a host that could not hold the model."""
    from trainer.checkpoint.resume import pin_revision
    from trainer.data.prepare import open_data, prepare
    from trainer.hub.files import fetch_weights
    from trainer.training.describe import describe
    from trainer.training.preflight import locate

    config = pin_revision(locate(config))
    model = describe(config)
    prepare(config, model.vocab, show=True)
    if config.model.kind == "hf":
        from trainer.training.notices import model_notices

        fetch_weights(config.model)
        for notice in model_notices(config, model, open_data(config, model.vocab)[0]):
            console.say(notice)
    return 0
