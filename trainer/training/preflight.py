"""Settles and checks all that can be settled and checked before a rank starts."""

import math
import os
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from trainer.checkpoint.compatibility import check_resume, check_resumed_data, check_same_model
from trainer.checkpoint.folder import offered
from trainer.checkpoint.resume import pin_revision
from trainer.checkpoint.retention import with_retention
from trainer.config.batch import with_default_batch
from trainer.config.keys import show
from trainer.config.mesh import Mesh
from trainer.config.schema import OUTPUTS, Config, MeshConfig, RunConfig
from trainer.data.sources import paths
from trainer.errors import InputError
from trainer.hub.files import fetch_weights
from trainer.losses.registry import loss_of
from trainer.models.units import ModelSpec
from trainer.planning import planner
from trainer.planning.costs.measured import with_run_mesh
from trainer.planning.hardware import (
    best_precision,
    own_memory_gib,
    require_present,
    resolve_hardware,
    with_hosts,
)
from trainer.planning.memory.hosts import check_offload
from trainer.planning.plan import Plan
from trainer.planning.search.meshes import given_axes, possible_meshes, product_words
from trainer.runs import allocation
from trainer.runs.ownership import protect_users_files
from trainer.training.describe import describe
from trainer.training.rate import with_warmup
from trainer.training.settling import settle_model

_MOST_CPU_RANKS = 256


def preflight(
    config: Config, world_size: int | None = None, trains: bool = True
) -> tuple[Config, ModelSpec]:
    """Fix the folder, devices, precision, mesh and batch. Reads neither weights nor data.

    `world_size` is the number of ranks where a launcher has decided it. Unless the job `trains`,
    it only evaluates a checkpoint, and needs no room for gradients or the optimizer's state.
    """
    planner.forget_data()
    config = with_warmup(with_retention(pin_revision(locate(config))))
    config = with_default_batch(resolve_hardware(_with_devices(config, world_size)))
    if config.train.precision == "auto":
        config = replace(config, train=replace(config.train, precision=best_precision(config)))
    config, model = settle_model(config)
    planned = model if trains else model.frozen()
    mesh = planner.choose_mesh(with_run_mesh(config), planned)
    if any(rank >= mesh.size for rank in config.model.slow_ranks or ()):
        raise InputError(
            f"model.slow_ranks={show(config.model.slow_ranks)} names a rank that the mesh lacks. "
            f"Use ranks from 0 to {mesh.size - 1}."
        )
    asked = config
    config = replace(
        planner.with_batch_settled(config, planned, mesh.dp),
        mesh=_resolved(config.mesh, mesh, model),
        hardware=replace(config.hardware, devices=mesh.size),
    )
    try:
        planner.precheck(config, planned)
    except planner.DoesNotFit as refusal:
        raise (planner.with_other_ways(refusal, asked, describe) if trains else refusal) from None
    return config, model


def _resolved(asked: MeshConfig, mesh: Mesh, model: ModelSpec) -> MeshConfig:
    """cp and ep stay unset where they do not apply, as in the runs of releases without them."""
    return replace(
        asked,
        pp=mesh.pp,
        tp=mesh.tp,
        dp=mesh.dp,
        sequence_parallel=mesh.sequence_parallel,
        cp=mesh.cp if mesh.cp > 1 else None,
        ep=mesh.ep if model.experts else None,
    )


def ready(config: Config, world_size: int | None = None, trains: bool = True) -> Config:
    """Run preflight on the host of rank 0, and then put the data and the weights on its disk."""
    from trainer.data.peeking import has_examples
    from trainer.data.prepare import prepare
    from trainer.training.evaluation.checks import check_measurable
    from trainer.training.reference.cost import prepare_teacher
    from trainer.training.token_tables import settled_lora

    if rate := config.model.attention_dropout:
        raise InputError(
            f"model.attention_dropout={rate:g} can be planned but not trained: Stagewise's "
            "attention has no dropout. Leave it out, or use `stagewise plan`."
        )
    if config.lora.quantize == "nf4" and not find_spec("bitsandbytes"):
        raise InputError(
            "lora.quantize=nf4 needs the bitsandbytes package. Run `pip install bitsandbytes` on "
            "every host, or use lora.quantize=none."
        )
    asked = _with_own_folder(config)
    config, model = _checked(asked, world_size, trains)
    loss_of(config.loss).check()
    prepare(config, model.vocab, trains=trains)
    check_measurable(config, model.vocab)
    check_resumed_data(config, model)
    if config.model.pretrained:
        fetch_weights(config.model)
    lora = settled_lora(config, model) if trains else config.lora
    if lora != config.lora or has_examples(config, trains):
        # Trained token tables take memory, and so does the longest document, which only
        # preparing finds. So the mesh is chosen again.
        asked = replace(asked, model=config.model, data=config.data, lora=lora)
        config, model = _checked(asked, world_size, trains)
    prepare_teacher(config, model, trains)
    return config


def _checked(asked: Config, world_size: int | None, trains: bool) -> tuple[Config, ModelSpec]:
    """Run preflight, and refuse a job that this host or its checkpoint does not allow."""
    config, model = preflight(asked, world_size, trains)
    check_host(config, world_size)
    if trains:  # whatever a hardware file says of its hosts, this one is at hand
        check_offload(config, model, Mesh.of(config.mesh), own_memory_gib())
    _check_checkpoint(config, model, trains)
    return config, model


def _check_checkpoint(config: Config, model: ModelSpec, trains: bool) -> None:
    if trains:
        check_resume(config, model)
    else:
        check_same_model(config, model, offered(Path(str(config.checkpoint.init_from)))[0])


def check_host(config: Config, world_size: int | None = None) -> None:
    """Refuse to start the ranks of a resolved config on a host that cannot run them."""
    require_present(config, on_this_host=not world_size)
    size = Mesh.of(config.mesh).size
    if not world_size and config.hardware.device == "cpu" and size > _MOST_CPU_RANKS:
        raise InputError(
            f"The mesh has {size} ranks, and one CPU host runs at most {_MOST_CPU_RANKS}. "
            "Use a smaller mesh, or `stagewise plan`."
        )


def launchable(config: Config, world_size: int | None, trains: bool = True) -> Config:
    """Return the config that `start` takes.

    On a cluster only rank 0 sees the devices, so it calls `ready` itself. This checks the rest.
    """
    if config.launcher.kind == "local":
        return ready(config, trains=trains)
    unnamed_job = config.launcher.kind == "slurm" and not (config.run.dir or config.run.name)
    located = locate(config if unnamed_job else _with_own_folder(config))
    if config.hardware.kind == "auto" and not config.hardware.stages:
        # The hosts may well have GPUs, which allow every mesh that CPUs do.
        unknown = replace(config.hardware, device=config.hardware.device or "cuda")
        probe = _with_devices(replace(pin_revision(located), hardware=unknown), world_size)
        probe, model = settle_model(probe)
        possible_meshes(probe, model)
    else:
        probe, model = preflight(located, world_size, trains)
    if not (config.launcher.dry_run or config.launcher.setup):  # the setup may fetch the data
        paths.local_files(located.data, trains=trains)
    _check_checkpoint(probe, model, trains)
    if unnamed_job:
        return replace(located, run=config.run)  # the folder is named after the job
    return located


def plan_ahead(
    asked: Config, world_size: int | None = None, hosts: Sequence[str] | None = None
) -> tuple[Plan, ModelSpec]:
    """Return the plan that training would make, with no rank started. `hosts` are the ranks'."""
    asked = with_hosts(asked, hosts or ())
    config, model = preflight(asked, world_size)
    profiles = {}
    if planner.needs_profile(config):
        from trainer.training.profiles import local_profiles, settled_here

        config = settled_here(config, model)
        profiles = local_profiles(config, model)
    ranked = None if config.partition.from_run else asked  # meshes are ranked without its times
    plan = planner.make_plan(config, model, profiles, ranked)
    if loss_of(config.loss).reference:
        from trainer.training.reference.cost import with_pass_billed

        plan = with_pass_billed(config, model, plan)
    return plan, model


def _with_devices(config: Config, world_size: int | None) -> Config:
    if world_size is None:
        return config
    if config.hardware.devices not in (None, world_size):
        raise InputError(
            f"hardware.devices={config.hardware.devices}, but the launcher gives a world size of "
            f"{world_size}. Leave hardware.devices out."
        )
    given = given_axes(config)
    named = math.prod(given.values())
    if world_size % named or (given.keys() >= {"pp", "tp", "dp"} and named != world_size):
        factors, whole = product_words(given)
        raise InputError(
            f"{factors} does not match the launcher's world size of {world_size}: "
            f"{whole} must equal it. "
            f"Start {named} ranks, or use factors of {world_size} and leave mesh.dp out."
        )
    return replace(config, hardware=replace(config.hardware, devices=world_size))


def run_folder(run: RunConfig) -> str:
    if run.dir:
        return _absolute(run.dir)
    if not run.name and allocation.job_name():
        return _absolute(str(allocation.free_folder(OUTPUTS)))
    # Runs that start in the same second must not take each other for a run to resume.
    unnamed = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}"
    return _absolute(str(OUTPUTS / (run.name or unnamed)))


def _with_own_folder(config: Config) -> Config:
    """Fix the folder of a run that is about to start, where it replaces nobody else's files."""
    run = config.run
    if not (run.dir or run.name) and allocation.job_name():
        run = replace(run, dir=str(allocation.claim_folder(OUTPUTS, config)))
    folder = run_folder(run)
    protect_users_files(Path(folder), sweep=False)
    return replace(config, run=replace(run, dir=folder))


def locate(config: Config) -> Config:
    """Return the config with paths that mean the same in every working folder."""
    data = config.data
    rule = config.checkpoint
    earlier = config.partition.from_run
    hostfile = config.launcher.hostfile
    return replace(
        config,
        run=replace(config.run, dir=run_folder(config.run)),
        data=replace(
            paths.located(data),
            tokenizer=_absolute_if_on_disk(data.tokenizer),
            chat_template=_absolute_if_on_disk(data.chat_template),
        ),
        loss=replace(config.loss, teacher=_absolute_if_on_disk(config.loss.teacher)),
        checkpoint=replace(
            rule,
            resume=rule.resume if rule.resume in ("auto", "never") else _absolute(rule.resume),
            init_from=rule.init_from and _absolute(rule.init_from),
        ),
        partition=replace(config.partition, from_run=earlier and _absolute(earlier)),
        launcher=replace(config.launcher, hostfile=hostfile and _absolute(hostfile)),
    )


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _absolute_if_on_disk(name: str | None) -> str | None:
    """Text that is not a path is a name on the hub or a template, and stays as it is."""
    return _absolute(name) if name and os.path.exists(_absolute(name)) else name
