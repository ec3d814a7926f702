"""The far end of ssh: runs DeepSpeed's node launcher for as long as the launching process lives.

Standard input brings the job, then a line a second with the stop signal, if there is one.
"""

import base64
import contextlib
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import NoReturn

import psutil

from trainer import console
from trainer.launch import processes
from trainer.launch.signals import STOP_SIGNALS
from trainer.launch.wire import Message, reserved_port

READY = "stagewise-ready"


def main() -> NoReturn:
    processes.adopt_orphans()
    with reserved_port() as port:
        os._exit(_serve(port))


def _serve(port: int) -> int:
    reached_at = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    print(f"\n{READY}", port, socket.gethostname(), *reached_at, flush=True)
    messages: queue.Queue[Message | None] = queue.Queue()
    threading.Thread(target=_read, args=(messages,), daemon=True).start()
    job = messages.get()
    if job is None:
        return 1
    if not os.path.isdir(job["cwd"]):
        console.say(f"The working folder {job['cwd']} does not exist there.")
        return 1
    # The node launcher needs no GPU. Each rank sets this variable again.
    environment = {**os.environ, **job["environment"], "DS_ACCELERATOR": "cpu"}
    launcher = subprocess.Popen(
        _command(job), cwd=job["cwd"], env=environment, stdin=subprocess.DEVNULL
    )
    status = _follow(launcher, messages, job["timeout_s"])
    launcher.kill()
    # The workers notice that, and rank 0's writes the summary.
    psutil.wait_procs(psutil.Process().children(recursive=True), timeout=5)
    processes.kill_descendants()
    return status


def _read(messages: queue.Queue[Message | None]) -> None:
    with contextlib.suppress(OSError, ValueError):
        for line in sys.stdin:
            messages.put(json.loads(line))
    messages.put(None)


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
    launcher: subprocess.Popen[bytes], messages: queue.Queue[Message | None], timeout_s: float
) -> int:
    heard = time.monotonic()
    passed_on = (0, False)
    while launcher.poll() is None and time.monotonic() - heard < timeout_s:
        try:
            message = messages.get(timeout=0.1)
        except queue.Empty:
            continue
        if message is None:
            return 1
        heard = time.monotonic()
        if passed_on != (stop := (message["signal"], message["urgent"])):
            passed_on = stop
            # Not to the node launcher, which would allow only 30 s for saving.
            with contextlib.suppress(psutil.Error):
                workers = psutil.Process(launcher.pid).children()
                if not workers:
                    return 128 + message["signal"]
                for worker in workers:
                    worker.send_signal(signal.SIGINT if message["urgent"] else message["signal"])
    # The node launcher turns a worker's death by signal N into 256 - N.
    stopped = {code: 128 + n for n in STOP_SIGNALS for code in (128 + n, 256 - n)}
    return {0: 0, 2: 2, **stopped}.get(launcher.returncode, 1)
