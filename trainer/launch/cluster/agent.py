"""The far end of ssh: runs DeepSpeed's node launcher for as long as the launching process lives.

Standard input brings the job, and then beats. The job prints beside our messages.
"""

import base64
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

import psutil

from trainer import console
from trainer.launch import processes
from trainer.launch.cluster.progress import ProgressReader
from trainer.launch.signals import STOP_SIGNALS
from trainer.launch.wire import Channel, Message, reserved_port
from trainer.runs.files import CONFIG


def main() -> NoReturn:
    processes.adopt_orphans()
    with reserved_port() as port:
        os._exit(_serve(Channel(sys.stdin, sys.stdout), port, Path(sys.argv[1])))


def _serve(channel: Channel, port: int, folder: Path) -> int:
    reached_at = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    print(flush=True)  # a login banner may not end its line
    host = socket.gethostname()
    has_run = os.path.exists(folder / CONFIG)
    channel.send("hello", host=host, port=port, reached_at=reached_at, has_run=has_run)
    job = channel.receive(None)
    if job is None:
        return 1
    if not os.path.isdir(job["cwd"]):
        console.say(f"The working folder {job['cwd']} does not exist there.")
        return 1
    # The node launcher needs no GPU. Each rank sets this variable again.
    environment = {**os.environ, **job["environment"], "DS_ACCELERATOR": "cpu"}
    progress = ProgressReader(folder) if job["reports_progress"] else None
    launcher = subprocess.Popen(
        _command(job), cwd=job["cwd"], env=environment, stdin=subprocess.DEVNULL
    )
    status = _follow(launcher, channel, job["timeout_s"], progress)
    launcher.kill()
    # The workers notice that, and rank 0's writes the summary.
    psutil.wait_procs(psutil.Process().children(recursive=True), timeout=5)
    processes.kill_descendants()
    return status


def _command(job: Message) -> list[str]:
    world = {host: list(range(slots)) for host, slots in job["hosts"].items()}
    return [
        *(sys.executable, "-P", "-m", "deepspeed.launcher.launch"),
        *("--log_level=critical", "--no_python", "--no_local_rank"),
        f"--world_info={base64.urlsafe_b64encode(json.dumps(world).encode()).decode()}",
        f"--node_rank={job['node_rank']}",
        f"--master_addr={job['address']}",
        f"--master_port={job['port']}",
        *processes.python_command("trainer.launch.worker"),
        job["task"],
    ]


def _follow(
    launcher: subprocess.Popen[bytes],
    channel: Channel,
    timeout_s: float,
    progress: ProgressReader | None,
) -> int:
    passed_on = (0, False)
    while (beat := channel.receive(timeout_s)) and launcher.poll() is None:
        if progress and (found := progress.read()):
            channel.send("progress", **found)
        if beat["kind"] == "beat" and passed_on != (stop := (beat["signal"], beat["urgent"])):
            passed_on = stop
            # Not to the node launcher, which would allow only 30 s for saving.
            with contextlib.suppress(psutil.Error):
                workers = psutil.Process(launcher.pid).children()
                if not workers:
                    return 128 + beat["signal"]
                for worker in workers:
                    worker.send_signal(signal.SIGINT if beat["urgent"] else beat["signal"])
    # The node launcher turns a worker's death by signal N into 256 - N.
    stopped = {code: 128 + n for n in STOP_SIGNALS for code in (128 + n, 256 - n)}
    status = launcher.poll()
    return 1 if status is None else {0: 0, 2: 2, **stopped}.get(status, 1)
