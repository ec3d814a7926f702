"""`stagewise doctor` on one rank. Every rank obeys rank 0, which also leads the examination."""

import os
import threading
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from trainer import console
from trainer.config.schema import Config
from trainer.doctor import orders, preset
from trainer.doctor.display import show
from trainer.doctor.examination import Examination
from trainer.doctor.probe import Probe
from trainer.doctor.task import HOSTS_VARIABLE, REPORT_FILE, DoctorTask
from trainer.errors import RunError
from trainer.parallel.listening import listener
from trainer.runs.files import write_json


def run_doctor(config: Config, task: DoctorTask, doing: Callable[[str], None]) -> int:
    rank = int(os.environ["RANK"])
    hosts = os.environ[HOSTS_VARIABLE].split(" ")
    if rank:
        _serve(config, rank)
        return 0
    leader = orders.Orders(_store(host=True), doing)
    # In a thread, so that rank 0 can still report when its own device or link is stuck.
    threading.Thread(target=_serve, args=(config, rank), daemon=True).start()
    with console.json_only(True):  # notices go to the log, since the report has all that they say
        report = Examination(config, hosts, leader.ask).run()
    failure = None
    if not report.ok:
        logs = Path(str(config.run.dir), "logs")
        failure = f"{report.findings[0].message}\nThe ranks' logs are in {logs}"
        if task.save:
            failure += "\nNo preset was saved."
    else:
        leader.ask(orders.BYE, dict.fromkeys(range(len(hosts)), ()), 5.0, False)
        if task.save:
            try:
                preset.save(Path(task.save), report, config)
                report.saved = task.save
            except OSError as error:
                failure = f"Cannot write --save {task.save} on {hosts[0]}: {error.strerror}."
    show(report.to_json(), task.as_json)
    write_json(Path(str(config.run.dir), REPORT_FILE), report.to_json())
    if failure:
        raise RunError(failure)  # which ends the ranks that are stuck
    return 0


def _serve(config: Config, rank: int) -> None:
    threading.Thread(target=orders.beat, args=(_store(), rank), daemon=True).start()
    orders.obey(_store(), rank, Probe(config))


def _store(host: bool = False) -> dist.Store:
    """A rank that cannot reach it keeps trying, until rank 0 has named it and ended the job."""
    address = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    return dist.TCPStore(
        address,
        port,
        is_master=host,
        timeout=timedelta(days=1),
        wait_for_workers=False,
        master_listen_fd=listener(address, port).detach() if host else None,
    )
