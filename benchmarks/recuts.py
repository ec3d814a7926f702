"""Live re-cuts: how soon they come, what they win, what they stall, and whether kills harm them.

python -m benchmarks.recuts [slow] [recovery] [healthy] [stall] [kills]
"""

import argparse
import contextlib
import json
import os
import random
import signal
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, product
from pathlib import Path
from statistics import median

from benchmarks.peers.workloads import WORKLOADS
from benchmarks.runs import emulated, train
from benchmarks.soaks.soak import final_files, newest, passes
from tests.launch.jobs import SMALL, STAGEWISE, Job, losses, steps
from tests.pool import Ranks
from tests.training.test_rebalance import order_recuts
from trainer.config.compose import compose
from trainer.config.schema import Config
from trainer.console import wording
from trainer.parallel.world import World
from trainer.runs.files import PLAN, RECUTS
from trainer.runs.run import read_run
from trainer.schedule.actions import ChunkCost
from trainer.schedule.graph import Graph
from trainer.schedule.registry import build
from trainer.training.preflight import ready

LAYERS, MICROBATCHES, FACTOR = 24, 8, 1.6
PIPELINE = [*emulated(LAYERS, 1.5), "schedule=1f1b", f"schedule.microbatches={MICROBATCHES}"]
LIVE = "partition.rebalance=true"
NO_BUBBLE = "schedule.microbatches=16"  # with 8, four healthy stages get the finding `bubble`


def with_slow_rank(stages: int, rank: int) -> list[str]:
    slow = [f"model.slow_ranks=[{rank}]", f"model.slow_factor={FACTOR}"]
    return [*PIPELINE, f"mesh.pp={stages}", *slow]


def best_by_hand(stages: int, rank: int) -> list[int]:
    """Simulate every way to share the layers, without the planner."""
    graph = Graph(build("1f1b", stages, MICROBATCHES))

    def span(counts: tuple[int, ...]) -> float:
        times = (count * (FACTOR if stage == rank else 1) for stage, count in enumerate(counts))
        return graph.span_s([ChunkCost(each, each, each) for each in times])

    shares = (each for each in product(range(1, LAYERS), repeat=stages) if sum(each) == LAYERS)
    return list(accumulate(min(shares, key=span)))[:-1]


def slow() -> Iterator[bool]:
    for stages, rank in ((3, 0), (3, 2), (4, 1), (4, 3)):
        job, cuts = with_slow_rank(stages, rank), wording.cuts([*best_by_hand(stages, rank)])
        live = train([*job, LIVE, "train.steps=20"]).summary
        by_hand = train([*job, "partition=manual", f"partition.cuts={cuts}", "train.steps=8"])
        behind = live["train/step_s"] / by_hand.summary["train/step_s"] - 1
        print(f"pp{stages}, rank {rank}:", *map(wording.recut, live["recuts"]))
        print(f"  {behind:+.1%} against {cuts}; {[f['kind'] for f in live['findings']]}")
        yield len(live["recuts"]) == 1 and live["recuts"][0]["step"] <= 15 and behind <= 0.05


def recovery() -> Iterator[bool]:
    for stages in (3, 4):
        job = [*with_slow_rank(stages, 1), LIVE, "model.slow_steps=[30,60]", "train.steps=90"]
        summary = train([*job, NO_BUBBLE]).summary
        print(f"pp{stages}:", *map(wording.recut, summary["recuts"]), sep="\n  ")
        yield len(summary["recuts"]) == 2 and not summary["findings"]


def healthy(count: int) -> Iterator[bool]:
    job = [*PIPELINE, LIVE, NO_BUBBLE, "train.steps=12"]
    jobs = ([*job, f"mesh.pp={3 + n % 2}"] for n in range(count))
    summaries = [train(job).summary for job in jobs]
    recuts, findings = ([x for s in summaries for x in s[key]] for key in ("recuts", "findings"))
    print(f"{len(recuts)} re-cuts and {len(findings)} findings in {count} healthy runs", *findings)
    yield not recuts and not findings


def train_with_recuts(world: World, config: Config, cuts_after: dict[int, list[float]]) -> int:
    from trainer.training.loop import train

    with contextlib.ExitStack() as stack:
        order_recuts(stack, world, cuts_after)
        return train(config, world, lambda: 0, lambda facts: None)


def stall() -> Iterator[bool]:
    """Both stalls run from the end of one step to the end of the next, less a usual step."""
    with tempfile.TemporaryDirectory() as temporary, contextlib.closing(Ranks(2)) as ranks:
        root = Path(temporary)
        job = [*WORKLOADS["smollm2"].split(), "mesh.pp=2", "train.micro_batch_size=1"]
        job += ["schedule=1f1b", "partition=manual", "wandb.mode=disabled", "hardware=cpu"]
        live = [*job, "partition.cuts=[20]", f"run.dir={root / 'live'}", LIVE, "train.steps=8"]
        config = ready(compose([*live, "checkpoint.enabled=false"]))
        ranks.run(train_with_recuts, config, {3: [24], 5: [20], 7: [24]})
        ranks.close()
        rows, recuts = steps(root / "live"), read_run(root / "live").summary["recuts"]
        usual_s = median(row["train/step_s"] for row in rows[2::2])
        moves_s = [r["stall_s"] + rows[r["step"] - 1]["train/step_s"] - usual_s for r in recuts]
        folder = root / "restarted"
        command = [*STAGEWISE, *job, f"run.dir={folder}", "train.steps=100"]
        with contextlib.ExitStack() as stack:
            stack.callback((first := Job([*command, "partition.cuts=[20]"], root)).kill)
            first.reach_step(folder, 2)
            first.process.send_signal(signal.SIGTERM)  # the step under way ends, and is saved
            began = time.monotonic() + usual_s
            first.finish(128 + signal.SIGTERM)
            stopped = time.monotonic()
            stack.callback((second := Job([*command, "partition.cuts=[24]"], root)).kill)
            second.reach_step(folder, newest(folder) + 1)
            start_s = time.monotonic() - stopped - usual_s
    print(
        f"smollm2, with steps of {usual_s:.1f} s: re-cuts stall for "
        f"{', '.join(f'{each:.1f}' for each in moves_s)} s. A restart takes "
        f"{stopped - began:.1f} s to save and stop, and {start_s:.1f} s to start and load."
    )
    yield max(moves_s) < stopped - began + start_s


def kill_a_recut(ranks: Ranks, config: Config, chance: random.Random, after: int) -> bool:
    """Kill some ranks around the re-cut after a step. Return whether it was under way."""
    folder, cuts = Path(str(config.run.dir)), [chance.choice([0.5, 1, 1.5, 2.5, 3])]
    recorded = len(stored_recuts(folder))
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(ranks.run, train_with_recuts, config, {after: cuts})
        on_record = chance.random() < 0.7
        while not (len(stored_recuts(folder)) > recorded if on_record else newest(folder) >= after):
            assert not job.done(), job.result()
            time.sleep(0.001)
        time.sleep(chance.expovariate(1 / 0.1) * on_record)
        for process in chance.sample(ranks.processes, chance.randint(1, ranks.size)):
            os.kill(process.pid, signal.SIGKILL)
        assert job.exception(), "the job outlived its kill"
    made = stored_recuts(folder)[recorded:]
    return bool(made) and made[0]["stall_s"] is None


def stored_recuts(folder: Path) -> list[dict[str, object]]:
    path = folder / RECUTS
    return list(json.loads(path.read_text())["recuts"]) if path.exists() else []


def kills(count: int) -> Iterator[bool]:
    """The undisturbed run makes the same re-cuts at the same steps."""
    chance = random.Random(0)
    job = [*SMALL, "model.layers=4", "model.tie_embeddings=true", "model.dropout=0.1", LIVE]
    job += ["mesh.pp=2", "mesh.dp=2", "memory.zero=1", "partition=manual", "partition.cuts=[2]"]
    job += ["optim.decay_steps=1000", "checkpoint.every=1"]
    with tempfile.TemporaryDirectory() as temporary, contextlib.closing(Ranks(4)) as ranks:
        calm, folder = Path(temporary, "calm"), Path(temporary, "killed")

        def configured(where: Path, last: int) -> Config:
            return ready(compose([*job, f"run.dir={where}", f"train.steps={last}"]))

        config = configured(folder, 1000)
        moving = sum(kill_a_recut(ranks, config, chance, newest(folder) + 2) for _ in range(count))
        last, recuts = newest(folder) + 2, json.loads((folder / RECUTS).read_text())["recuts"]
        ranks.run(train_with_recuts, configured(folder, last), {})
        cuts_after = {recut["step"] - 1: recut["cuts"] for recut in recuts}
        ranks.run(train_with_recuts, configured(calm, last), cuts_after)
        print(f"{count} kills, {moving} of them in a move; {len(recuts)} re-cuts in {last} steps")
        checks = {
            "each step logged once": [row["step"] for row in steps(folder)]
            == [*range(1, last + 1)],
            "the newest cuts": json.loads((folder / PLAN).read_text())["cuts"]
            == recuts[-1]["cuts"],
            "the same losses": losses(folder) == losses(calm),
            "the same bits in all state": final_files(folder) == final_files(calm),
        }
        yield passes(checks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help="all five by default")
    parser.add_argument("--count", type=int, default=20, help="of healthy runs, and of kills")
    args = parser.parse_args()
    parts = {"slow": slow(), "recovery": recovery(), "healthy": healthy(args.count)}
    parts |= {"stall": stall(), "kills": kills(args.count)}
    if unknown := set(args.parts) - set(parts):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(parts)}")
    results = [good for name in args.parts or parts for good in parts[name]]
    print("All held." if all(results) else "MISSED")
    return 0 if all(results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
