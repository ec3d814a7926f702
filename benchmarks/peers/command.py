"""Stagewise beside stock DeepSpeed, torch.distributed.pipelining and the limit."""

import argparse
import json
import os
import sys
import tempfile
from contextlib import closing, redirect_stdout
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.peers.chats import AnswersShape, ChatShape
from benchmarks.peers.links import cables
from benchmarks.peers.workloads import ANSWERS, SLOWDOWNS, WORKLOADS, configure
from tests.pool import Ranks
from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.report.terminal import table

PEERS = ("deepspeed_default", "deepspeed_best", "torch_best", "limit")
CHAT_PEERS = ("deepspeed_best", "torch_best", "trl", "stagewise_unshared")
CONTENDERS = {  # of the workloads that have others than PEERS
    "agent": CHAT_PEERS,
    "hybrid": ("stagewise_unshared",),
    "pairs": ("trl", "stagewise_unshared"),
    "rollouts": ("stagewise_unshared",),
    "long": ("deepspeed_best", "torch_best", "stagewise_unsliced"),
    "slow_link": ("deepspeed_best", "torch_best", "fsdp2"),
}
TABLES = {
    "speed": "Step time over Stagewise's",
    "our_layers": "The same, with Stagewise's layers given to the peers",
    "memory": "Peak memory in tensors",
}
TOLERANCES = {"fp32": {"loss": 1e-4, "grad_norm": 2e-3}, "bf16": {"loss": 1e-2, "grad_norm": 5e-2}}
_DEADLINE_S = 24 * 3600


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("overrides", nargs="*", help="as for stagewise")
    add("--json", action="store_true", help="print only JSON on standard output")
    add("--workload", choices=WORKLOADS, default="llama")
    add("--rounds", type=int, default=5, help="timed steps of each contender (default: 5)")
    add(
        "--peer",
        choices=sorted(set(PEERS).union(*CONTENDERS.values())),
        action="append",
        help="only this contender; may be repeated",
    )
    add("--compiled", action="store_true", help="also time Stagewise with model.compile=true")
    add("--table", choices=TABLES, action="append", help="only this table; may be repeated")
    add("--search-again", action="store_true", help="ignore the peers' cached best setups")
    add(
        "--chats",
        type=int,
        nargs=5,
        metavar=ChatShape._fields,
        default=(),
        help="for agent and hybrid",
    )
    add("--lengths", type=int, nargs=2, metavar=("prompt", "answer"), help="for pairs and rollouts")
    add("--group", type=int, help="the rollouts for one prompt (default: 8)")
    add("--packs", type=int, default=8, help="the peers' microbatches of chats (default: 8)")
    add("--link", choices=cables.KINDS, default="busy", help="for slow_link (default: busy)")
    add("--serial", action="store_true", help="for slow_link: a group's transfers go one by one")
    options = parser.parse_intermixed_args(argv)
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    return options


def _answers(options: argparse.Namespace) -> AnswersShape | None:
    if not (usual := ANSWERS.get(options.workload)):
        return None
    prompt, answer = options.lengths or (usual.prompt, usual.answer)
    group = options.group if options.workload == "rollouts" else None
    return AnswersShape(prompt, answer, group or usual.answers)


def compare(world: Any, config: Config, options: argparse.Namespace) -> dict[str, Any]:
    """What every rank runs."""
    from benchmarks.peers import contest, meters  # torch and DeepSpeed, which the parent can spare

    job, emulated = contest.open_job(config, world), config.model.kind == "emulated"
    job = replace(job, packed_microbatches=options.packs)
    slowdown = SLOWDOWNS.get(options.workload, 1.0)
    offered = CONTENDERS.get(options.workload, PEERS)
    has_pipelines = "deepspeed_best" in offered
    if has_pipelines:
        job = contest.with_fastest_kernels(job)
    report: dict[str, Any] = {
        "workload": " ".join([options.workload, *options.overrides]),
        "hardware": f"{world.size} {world.device.type} ranks",
        "precision": config.train.precision,
        "emulated": emulated,
        "budget_gib": config.memory.budget_gib,
        "peer_kernels": job.kernels,
    }
    if job.has_examples:
        report["token_ratio"] = contest.token_ratios(job, options.rounds + 1)
    chosen = options.peer or offered
    usual = [name for name in TABLES if has_pipelines or name != "our_layers"]
    for name in ["speed"] if emulated else options.table or usual:
        meters.say(world, f"{TABLES[name]}:")
        if name == "memory":
            report[name] = contest.memory(job, has_pipelines)
            continue
        peers = [peer for peer in chosen if name == "speed" or peer != "limit"]
        peers += [contest.COMPILED] * (options.compiled and name == "speed")
        our_layers = emulated or name == "our_layers"
        report[name] = contest.speed(
            job, peers, our_layers, options.rounds, options.search_again, slowdown
        )
    rows = report.get("speed", {})
    if emulated:
        work_s = sum(sum(unit.block.seconds) for unit in job.model.units) / config.mesh.pp
        for row in rows.values():
            busy_s = work_s * job.plan.layout.schedule.microbatches
            row["idle_fraction"] = 1 - busy_s / median(row["step_s"])
    report["speed_vs"] = {name: rows[name]["speed_vs"] for name in chosen if name in rows}
    return report


def _on_ranks(config: Config, options: argparse.Namespace) -> dict[str, Any]:
    with closing(Ranks(Mesh.of(config.mesh).size, config.hardware.device)) as ranks:
        return ranks.run(compare, config, options, deadline_s=_DEADLINE_S)[0]


def _on_two_hosts(config: Config, options: argparse.Namespace) -> dict[str, Any]:
    """FSDP2 is left out unless it is asked for, or the link is the one that is sized by it."""
    from benchmarks.peers.links import race

    usual = [name for name in CONTENDERS["slow_link"] if name != race.FSDP]
    options.peer = options.peer or usual + [race.FSDP] * (options.link == "10gbe")
    with (
        cables.joined_hosts(options.link) as (hosts, slow_down),
        closing(Ranks(2, hosts=hosts)) as ranks,
    ):
        pace = ranks.run(race.prepare, config, options, hosts[0].address)[0]
        slow_down(shape := cables.shape_of(options.link, pace))
        found = ranks.run(race.compare, config, options, deadline_s=_DEADLINE_S)[0]
    transport = "a serial transport" if options.serial else "gloo"
    return {
        "workload": " ".join([options.workload, *options.overrides]),
        "hardware": f"2 cpu ranks on {transport}, over a link of the kind {options.link}",
        "precision": config.train.precision,
        "emulated": False,
        "link": shape._asdict() | {"stage_s": pace.stage_s},
    } | found


def disagreements(report: dict[str, Any]) -> list[str]:
    return [
        f"{name} ({title}) differs from Stagewise by {row['difference'][key]:.1e} in {key}."
        for title in TABLES
        for name, row in report.get(title, {}).items()
        for key, tolerance in TOLERANCES[report["precision"]].items()
        if "difference" in row and not row["difference"][key] <= tolerance
    ]


def as_text(report: dict[str, Any]) -> str:
    label = ", emulated" if report["emulated"] else ""
    label += f", budget {report['budget_gib']:g} GiB" if report["budget_gib"] else ""
    parts = [f"{report['workload']}: {report['hardware']}, {report['precision']}{label}"]
    if ratios := report.get("token_ratio"):
        parts[0] += (
            "\nThe documents have {computed:.2f} times the tokens that Stagewise computes, and "
            "{distinct:.2f} times the distinct ones, with {flops:.2f} times their FLOPs."
        ).format(**ratios)
    for key, title in TABLES.items():
        if rows := [_cells(name, row) for name, row in report.get(key, {}).items()]:
            body = [[row.get(column, "") for column in rows[0]] for row in rows]
            parts.append(f"{title}\n{table(list(rows[0]), body, left=('contender', 'setup'))}")
    if plan := report.get("plan"):
        parts.append(f"The plan is {plan['over_measured']:.2f} times the step. {plan['limit']}")
    return "\n\n".join(parts)


def _cells(name: str, row: dict[str, Any]) -> dict[str, str]:
    cells = {"contender": name, "setup": row.get("setup", "")}
    if "peak_gib" in row:
        return cells | {
            f"stage {n} MiB": f"{gib * 1024:.2f}" for n, gib in enumerate(row["peak_gib"])
        }
    cells["step s"] = f"{median(row['step_s']):.3f}"
    cells["ratio"] = f"{row['speed_vs']:.3f}"
    cells["spread"] = "{:.2f}-{:.2f}".format(*row["spread"])
    if "idle_fraction" in row:
        cells["idle"] = f"{row['idle_fraction']:.1%}"
    if "losses" in row:
        cells["last loss"] = f"{row['losses'][-1]:.5f}"
    return cells


def main(argv: list[str]) -> int:
    options = parse(argv)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        try:
            shapes = ChatShape(*options.chats), _answers(options)
            steps = options.rounds + 2  # a warm-up, and one that is read ahead
            config = configure(options.workload, options.overrides, Path(folder), *shapes, steps)
        except InputError as error:
            print(error)
            return 2
        if options.workload in SLOWDOWNS and config.hardware.device != "cpu":
            print(f"--workload {options.workload} slows a CPU core down. Use hardware=cpu.")
            return 2
        offered = CONTENDERS.get(options.workload, PEERS)
        if {*(options.peer or ())} - {*offered}:
            print(f"The contenders of --workload {options.workload} are {', '.join(offered)}.")
            return 2
        has_hosts = options.workload == "slow_link"
        if has_hosts and (os.geteuid() or Mesh.of(config.mesh).size != 2):
            print("--workload slow_link makes two hosts of one rank. Run it as root, on two ranks.")
            return 2
        report = (_on_two_hosts if has_hosts else _on_ranks)(config, options)
    print(json.dumps(report, indent=2) if options.json else as_text(report))
    for line in (wrong := disagreements(report)):
        print(line, file=sys.stderr)
    return 1 if wrong else 0
