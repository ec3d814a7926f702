"""Stands in for ssh and an agent. Files in the working folder say what each host does.

down-HOST     the host does not answer, and a connection to it fails
private       only alpha sees the run
refuse        the numbers of hosts on which the job is refused
pace.json     what the first host reports
finish        the job completes
"""

import json
import select
import sys
from pathlib import Path

host = sys.argv[sys.argv.index("--") + 1]
lines = open(0, "rb", buffering=0)  # noqa: SIM115


def say(**message):
    print(json.dumps(message), flush=True)


def listen():
    while not Path(f"down-{host}").exists():
        if select.select([lines], [], [], 0.02)[0]:
            return json.loads(lines.readline() or sys.exit(1))
    sys.exit(255)


if Path(f"down-{host}").exists():
    sys.exit(255)
has_run = Path("starts").exists() and (host == "alpha" or not Path("private").exists())
say(kind="hello", host=host, port=1, reached_at=[], has_run=has_run)
job = listen()
if job["node_rank"] == 0:
    with open("starts", "a") as starts:
        print(json.dumps(job), file=starts)
if Path("refuse").exists() and str(len(job["hosts"])) in Path("refuse").read_text():
    sys.exit(2)
while not Path("finish").exists():
    if job["reports_progress"]:
        say(kind="progress", **json.loads(Path("pace.json").read_text())[str(len(job["hosts"]))])
    if number := listen()["signal"]:
        sys.exit(128 + number)
    if any(Path(f"down-{other}").exists() for other in job["hosts"] if other != host):
        sys.exit(1)
