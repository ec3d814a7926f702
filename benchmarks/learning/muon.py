"""Does Muon reach AdamW's final held-out loss in 0.7 of the steps?

python -m benchmarks.learning.muon [overrides]

The text is this Python's documentation topics and the docstrings of its library. No paragraph comes
twice, every tenth text is held out, and no run completes an epoch. Each run has a whole schedule of
its own length. Both optimizers try the same rates, and a sweep whose best rate is at its edge goes
on in that direction. Muon passes if its best loss is no higher than AdamW's best.
"""

import argparse
import ast
import json
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

from benchmarks.runs import train

STEPS = {"adamw": 300, "muon": 210}
RATES = (2.5e-3, 5e-3, 1e-2)
JOB = (
    *("model=tiny", "mesh=single", "partition=analytic", "train.global_batch_size=16"),
    *("optim.warmup_fraction=0.1", "optim.lr_decay=cosine", "train.eval_batches=32"),
)
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef)


class Result(NamedTuple):
    held_out_loss: float
    lr: float
    step_s: float


def documentation() -> Iterator[str]:
    yield from topics.values()
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        nodes = (n for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, _DOCUMENTED))
        yield "\n\n".join(filter(None, map(ast.get_docstring, nodes)))


def write_text(folder: Path) -> list[str]:
    """Write both sets, and return the overrides that name them."""
    seen = set()
    with open(folder / "train.jsonl", "w") as trained, open(folder / "held.jsonl", "w") as held:
        for number, text in enumerate(documentation()):
            paragraphs = [each for each in dict.fromkeys(text.split("\n\n")) if each not in seen]
            seen.update(paragraphs)
            if new := "\n\n".join(paragraphs).strip():
                print(json.dumps({"text": new}), file=trained if number % 10 else held)
    return [f"data.path={trained.name}", f"data.eval_path={held.name}"]


def run(kind: str, lr: float, steps: int, job: Sequence[str]) -> Result:
    summary = train([*job, f"optim={kind}", f"optim.lr={lr}", f"train.steps={steps}"]).summary
    result = Result(summary["eval/loss"], lr, summary["train/step_s"])
    print(json.dumps({"optim": kind, "steps": steps, **result._asdict()}), flush=True)
    return result


def sweep(kind: str, job: Sequence[str]) -> Result:
    results = [run(kind, lr, STEPS[kind], job) for lr in RATES]
    while True:
        best = min(results)
        tried = [result.lr for result in results]
        if min(tried) < best.lr < max(tried):
            return best
        results.append(run(kind, best.lr * (2 if best.lr == max(tried) else 0.5), STEPS[kind], job))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    overrides = parser.parse_args().overrides
    with tempfile.TemporaryDirectory() as folder:
        job = [*JOB, *write_text(Path(folder)), *overrides]
        best = {kind: sweep(kind, job) for kind in STEPS}
    for kind, (loss, lr, step_s) in best.items():
        steps = STEPS[kind]
        print(
            f"{kind}: {loss:.3f} after {steps} steps and {steps * step_s:.1f} s, at a rate of {lr}"
        )
    if best["muon"].held_out_loss > best["adamw"].held_out_loss:
        raise SystemExit("Muon has not reached AdamW's loss.")


if __name__ == "__main__":
    main()
