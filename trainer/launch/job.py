"""One job on its run folder: the lock, resolved.yaml, each start of the ranks, and the verdict."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from trainer.checkpoint.resume import how_to_resume
from trainer.config import stored
from trainer.config.schema import Config
from trainer.doctor.task import DoctorTask
from trainer.errors import InputError, RunError
from trainer.launch import causes, local
from trainer.launch.causes import Ending
from trainer.launch.signals import Stop
from trainer.launch.supervisor import Peer, RankSlot, Supervisor
from trainer.launch.wire import LOOPBACK, reserved_port
from trainer.runs import rundir
from trainer.runs.files import CONFIG, write_text
from trainer.runs.run import ended_diverged


def run_job(
    config: Config,
    task: str,
    slots: list[RankSlot],
    restarts: int,
    others: Sequence[Peer] = (),
    address: str = LOOPBACK,
) -> Ending:
    """Runs `slots`, rank 0 first, below this process, and the rest on the nodes in `others`."""
    folder = Path(str(config.run.dir))
    with rundir.locked(folder) as lock, Stop().listening() as stop:
        anchor = rundir.Anchor(folder)
        if not (folder / CONFIG).exists():
            _write_resolved(config, folder)

        def attempt() -> Ending:
            nonlocal config, folder
            with local.node(slots, address) as own, reserved_port() as port:
                supervisor = Supervisor(config, [own, *others], stop)
                _order(config, task, [own, *others], port, lock)
                try:
                    if doctor := DoctorTask.parse(task):
                        ending = supervisor.examine(doctor)
                    else:  # an earlier run's config stays until its checkpoints accept this one
                        ending = supervisor.watch(lambda: _write_resolved(config, folder))
                finally:
                    supervisor.clear()
            folder = anchor.path  # the folder may have been renamed
            config = replace(config, run=replace(config.run, dir=str(folder)))
            if supervisor.training:
                config = resuming(config)
            if ending.cause is not None:
                causes.tell(ending.text)
                if task == "train":
                    causes.record(folder, ending, supervisor.training)
            return ending

        def hopeless() -> bool:
            lost_a_host = any(peer.channel.closed for peer in others)
            return task != "train" or bool(stop.number) or lost_a_host or ended_diverged(folder)

        ending = with_restarts(attempt, restarts, hopeless)
        cut_short = task == "train" and ending.cause and ending.status != InputError.exit_status
        if cut_short and (advice := how_to_resume(config)):
            causes.tell(advice)
        return ending


def with_restarts(
    attempt: Callable[[], Ending], restarts: int, hopeless: Callable[[], bool]
) -> Ending:
    """Only a failed run is tried again: never a wrong input, nor a run that was told to stop."""
    ending = attempt()
    for count in range(1, restarts + 1):
        if ending.status != 1 or hopeless():
            break
        causes.tell(f"Restart {count} of {restarts} (launcher.max_restarts).")
        ending = attempt()
    return ending


def resuming(config: Config) -> Config:
    """`checkpoint.resume=never` speaks of a job's first start, not of its later ones."""
    if config.checkpoint.resume != "never":
        return config
    return replace(config, checkpoint=replace(config.checkpoint, resume="auto"))


def _order(config: Config, task: str, peers: Sequence[Peer], port: int, lock: int) -> None:
    own = peers[0]
    environment = {
        "WORLD_SIZE": str(sum(len(peer.slots) for peer in peers)),
        "MASTER_ADDR": own.address,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": None,  # every start has a new store, in rank 0
    }
    order = {
        "config": stored.dump(config),  # no secret crosses the network: each host has its own
        "task": task,
        "folder": config.run.dir,
        "device": config.hardware.device,
    }
    sys.stdout.flush()
    for peer in peers:
        fields = {**order, **peer.extras, "slots": peer.slots, "address": peer.address}
        if peer is own:
            fields["config"] = stored.dump(config, redact=False)
        fields["environment"] = {**peer.extras.get("environment", {}), **environment}
        peer.channel.send("start", [1, lock] if peer is own else [], **fields)


def _write_resolved(config: Config, folder: Path) -> None:
    try:
        write_text(folder / CONFIG, stored.dump(config))
    except OSError as error:
        raise RunError(f"Cannot write to run.dir={folder}: {error.strerror}.") from None
