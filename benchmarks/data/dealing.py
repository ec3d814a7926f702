"""What `schedule.balance` wins on documents of log-normal length, measured and simulated.

python -m benchmarks.data.dealing [--steps N] [--only measured|simulated] [overrides]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.turns import take_turns
from tests.pool import Ranks
from trainer.config.compose import compose
from trainer.parallel.world import World
from trainer.planning.costs import documents
from trainer.report.terminal import table
from trainer.training.preflight import plan_ahead, preflight

MEASURED = (
    "hardware=cpu mesh.pp=1 mesh.dp=2 model.layers=3 model.hidden=64 model.heads=2 model.mlp=176 "
    "data.seq_len=2048 train.micro_batch_size=1 schedule.microbatches=4"
)
SIMULATED = (
    "model=llama3_8b hardware=h100 partition=analytic mesh.pp=4 mesh.dp=8 mesh.cp=1 schedule=1f1b "
    "train.micro_batch_size=1 schedule.microbatches=16"
)
TP_BY_LENGTH = {8192: 1, 32768: 4, 131072: 8}
SPREAD = 1.5  # the standard deviation of the logarithm of a document's length
SIMULATED_STEPS = 4


def write_documents(path: Path, tokens: int, median_length: int) -> list[str]:
    """Return the overrides that read them."""
    rng = np.random.default_rng(0)
    stream = rng.integers(1, 256, tokens, dtype=np.uint16)
    lengths = rng.lognormal(np.log(median_length), SPREAD, tokens // median_length)
    ends = np.cumsum(np.ceil(lengths).astype(int))
    stream[ends[ends < tokens]] = 0
    np.save(path, stream)
    return [f"data.path={path}", "data.eos_id=0"]


def race(world: World, overrides: list[str], steps: int) -> dict[str, float]:
    """Two sessions take the same steps in turns, one of them with dealing."""
    import torch

    from trainer.training.dealing import Dealer
    from trainer.training.session import Session, shared_plan

    sessions = {}
    for balance in (False, True):
        config, model = preflight(compose([*overrides, f"schedule.balance={balance}"]), world.size)
        plan = shared_plan(config, model, world)
        sessions[balance] = Session(config, model, plan.layout, world)
    taken = take_turns(sessions, lambda key, step: sessions[key].step(step, 1e-4), steps, world)
    seconds = {balance: sum(own.seconds) for balance, own in taken.items()}

    data, size = sessions[True].data, plan.layout.global_batch_size
    firsts, dealer = range(size, (steps + 1) * size, size), Dealer(config, model, data)
    began = time.perf_counter()
    for first in firsts:
        dealer.share(plan.layout, 0, first)
    dealing_s = time.perf_counter() - began
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        busy_s = sum(sessions[True].step(n, 1e-4).timings.totals.busy_s for n in range(2, 6))
    kernels = (each for each in trace.key_averages() if "flash_attention" in each.key)
    positions = [data.read(first, size).positions for first in firsts]
    costs = documents.SequenceCosts(config, model)
    return {
        "attention's share of the work": sum(k.self_cpu_time_total for k in kernels) / 1e6 / busy_s,
        "simulated gain": documents.dealing_gain(costs, plan, positions),
        "measured gain": 1 - seconds[True] / seconds[False],
        "reading and dealing, of a step": dealing_s / seconds[True],
    }


def simulate(folder: Path) -> str:
    from trainer.data.prepare import open_data

    given, rows = write_documents(folder / "long.npy", 2**26, median_length=1024), []
    for seq_len, tp in TP_BY_LENGTH.items():
        config = compose([*SIMULATED.split(), *given, f"data.seq_len={seq_len}", f"mesh.tp={tp}"])
        plan, model = plan_ahead(config)
        config, size = preflight(config, None)[0], plan.layout.global_batch_size
        data, costs = open_data(config, model.vocab)[0], documents.SequenceCosts(config, model)
        steps = [data.read(n * size, size).positions for n in range(SIMULATED_STEPS)]
        gain = documents.dealing_gain(costs, plan, steps)
        rows.append((f"{seq_len:,}", str(plan.layout.mesh), f"{gain:.1%}"))
    return table(("tokens", "mesh of llama3_8b", "simulated gain"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for the measured job")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--only", choices=("measured", "simulated"))
    arguments = parser.parse_args()
    print("A gain is the share of the step's time that dealing saves.")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.only != "simulated":
            given = write_documents(Path(folder, "short.npy"), 2**21, median_length=512)
            ranks, overrides = Ranks(2), [*MEASURED.split(), *given, *arguments.overrides]
            try:
                figures = ranks.run(race, overrides, arguments.steps, deadline_s=3600)[0]
            finally:
                ranks.close()
            print(*(f"{name}: {value:.2%}" for name, value in figures.items()), sep="\n")
        if arguments.only != "measured":
            print(simulate(Path(folder)))


if __name__ == "__main__":
    main()
