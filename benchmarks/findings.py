"""Whether findings name planted faults on real ranks, and whether their remedies pay.

Exits 1 where one is wrong, or wins less than two thirds or more than four thirds of its gain.
"""

import argparse
from collections.abc import Iterator
from statistics import median

from benchmarks.engine import alternate, on_ranks
from benchmarks.runs import emulated, train
from trainer.runs.files import Json

BLAMING = ("imbalanced_stage", "slow_device")
PIPELINE = [
    *emulated(64, 2.5),
    "mesh.pp=4",
    "mesh.dp=2",
    "schedule=1f1b",
    "schedule.microbatches=16",
    "train.steps=5",
]
HEAVY_HEAD = [
    "model.layers=12",
    "model.hidden=256",
    "model.mlp=704",
    "model.vocab=16384",
    "data.seq_len=256",
    "mesh.pp=2",
    "schedule=1f1b",
    "schedule.microbatches=8",
    "partition=uniform",
    "train.steps=7",
]


def blamed(summary: Json) -> list[tuple[str, int | None, int | None]]:
    return [(f["kind"], f["stage"], f["rank"]) for f in summary["findings"] if f["kind"] in BLAMING]


def mended(overrides: list[str], fault: tuple[str, int, int | None]) -> bool:
    before = train(overrides).summary
    finding = next((f for f in before["findings"] if f["kind"] == fault[0]), None)
    if blamed(before) != [fault] or not finding or not finding["overrides"]:
        print(f"MISSED {fault}: {before['findings']}", flush=True)
        return False
    remedied = [*overrides, *finding["overrides"]]
    if before["emulated"]:
        gains = [1 - train(remedied).summary["train/step_s"] / before["train/step_s"]]
    else:  # real arithmetic drifts with the machine, so the two layouts take turns
        old, new = on_ranks(2, alternate, [" ".join(overrides), " ".join(remedied)], 11)[0]
        gains = [1 - b.step_s / a.step_s for a, b in zip(old, new, strict=True)]
    good = abs(median(gains) - finding["gain"]) <= finding["gain"] / 3
    print(
        f"{fault[0]}, stage {fault[1]}, rank {fault[2]}: costs {finding['cost']:.1%}, promises "
        f"{finding['gain']:.1%}, wins {median(gains):.1%} with {' '.join(finding['overrides'])}"
        f"{'' if good else '  MISSED'}",
        flush=True,
    )
    return good


def stages() -> Iterator[bool]:
    for stage in range(4):
        factors = ",".join("1.2" if layer // 16 == stage else "1" for layer in range(64))
        overrides = [*PIPELINE, f"model.layer_factors=[{factors}]"]
        yield mended(overrides, ("imbalanced_stage", stage, None))


def ranks() -> Iterator[bool]:
    for rank in (0, 3, 5, 6):
        overrides = [*PIPELINE, f"model.slow_ranks=[{rank}]", "model.slow_factor=1.2"]
        yield mended(overrides, ("slow_device", rank // 2, rank))


def healthy(runs: int) -> Iterator[bool]:
    found = [finding for _ in range(runs) for finding in train(PIPELINE).summary["findings"]]
    print(
        f"healthy: {len(found)} findings in {runs} runs", *(f["message"] for f in found), sep="\n"
    )
    yield not found


def head() -> Iterator[bool]:
    yield mended(HEAVY_HEAD, ("imbalanced_stage", 1, None))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["stages", "ranks", "healthy", "head"])
    parser.add_argument("--healthy-runs", type=int, default=20)
    args = parser.parse_args()
    parts = {
        "stages": stages(),
        "ranks": ranks(),
        "healthy": healthy(args.healthy_runs),
        "head": head(),
    }
    results = [good for name, part in parts.items() if args.only in (None, name) for good in part]
    return 0 if all(results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
