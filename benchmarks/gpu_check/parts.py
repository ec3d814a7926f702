"""The parts of the check, the most important first. Each returns its figures, or raises Failed."""

import json
import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from benchmarks.gpu_check.runner import ROOT, Failed, Runner

Results = dict[str, dict]

_SMALL = (
    *("model.layers=2", "model.hidden=128", "model.heads=4", "model.kv_heads=2"),
    *("train.global_batch_size=4", "train.micro_batch_size=1", "train.precision=bf16"),
    "data.path=documents.jsonl",
)
_CHECKPOINT_EVERY, _REPEATED_STEPS = 20, 3
# Flash attention's backward sums in no fixed order. A lost optimizer state costs far more.
_GPU_REPEAT_TOLERANCE = 2e-3


class Model(NamedTuple):
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    mlp: int
    vocab: int
    seq_len: int
    micro_batch_size: int = 2
    global_batch_size: int = 16
    steps: int = 10


BILLION = Model(16, 2048, 32, 8, 8192, 128_256, 2048)  # 1.24B parameters, as Llama 3.2 1B has
REDUCED = Model(2, 64, 4, 2, 128, 512, 32, global_batch_size=4, steps=4)


class Part(NamedTuple):
    name: str
    weight: float  # its share of the time
    run: Callable[[Runner, Results], dict]


def doctor(runner: Runner, _earlier: Results) -> dict:
    """Records the machine, and shows at once where torch cannot use the GPU."""
    runner.stagewise("machine", "doctor", "mesh=single")
    report = json.loads((runner.scratch / "machine/doctor/doctor.json").read_text())
    keys = ["name", "versions", "attention", "passed_over"]
    keys += ["bf16_tflops", "fp32_tflops", "memory_gb_per_s"]
    warnings = [finding["message"] for finding in report["findings"]]
    return {key: report["ranks"][0][key] for key in keys} | {"warnings": warnings}


def cuda_tests(runner: Runner, _earlier: Results) -> dict:
    """Only their files are collected, since other tests need packages that may be missing."""
    files = [f for f in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.cuda" in f.read_text()]
    runner.python(
        *("-m", "pytest", "-v", "-m", "cuda", "-p", "no:cacheprovider", "--junitxml=tests.xml"),
        *("--continue-on-collection-errors", "--basetemp=tests", *map(str, files)),
    )
    suite = ElementTree.parse(runner.scratch / "tests.xml").getroot()[0].attrib
    skipped = int(suite["skipped"])
    passed = int(suite["tests"]) - skipped
    if not passed and not runner.reduced:
        raise Failed(f"All {skipped} tests were skipped, as no GPU was found.")
    return {"tests_passed": passed, "tests_skipped": skipped}


def verify(runner: Runner, _earlier: Results) -> dict:
    runner.stagewise("verify", "verify", "mesh=single", *_small(runner))
    return {"matches": True}


def pipeline(runner: Runner, _earlier: Results) -> dict:
    runner.stagewise("pipeline", *_two_ranks(runner), "schedule=zb_v", "train.steps=20")
    losses = _losses(runner.scratch / "pipeline")
    if not losses[-1] < 0.8 * losses[0]:
        raise Failed(
            f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}. It should fall more."
        )
    return {"first_loss": losses[0], "last_loss": losses[-1]}


def resume(runner: Runner, _earlier: Results) -> dict:
    """The steps between the checkpoint and the kill are taken twice, and must agree."""
    folder = runner.scratch / "resume"
    job = (*_two_ranks(runner), f"checkpoint.every={_CHECKPOINT_EVERY}", "optim.decay_steps=1000")

    def is_past_a_checkpoint() -> bool:
        saves, since = divmod(len(_losses(folder)), _CHECKPOINT_EVERY)
        return saves > 0 and _REPEATED_STEPS <= since < _CHECKPOINT_EVERY / 2

    runner.stagewise("resume", *job, "train.steps=1000", kill_when=is_past_a_checkpoint)
    before = _losses(folder)
    saved = len(before) - len(before) % _CHECKPOINT_EVERY
    runner.stagewise("resume", *job, f"train.steps={saved + _REPEATED_STEPS}")
    starts = _summary(folder)["starts"]
    if starts != [1, saved + 1]:
        raise Failed(f"The run began at steps {starts}, where its checkpoint is of step {saved}.")
    first, again = before[saved : saved + _REPEATED_STEPS], _losses(folder)[saved:]
    tolerance = 0 if runner.reduced else _GPU_REPEAT_TOLERANCE
    if not all(math.isclose(a, b, rel_tol=tolerance) for a, b in zip(first, again, strict=True)):
        raise Failed(f"The losses after step {saved} were {first}, and after resuming {again}.")
    return {
        "killed_after_step": len(before),
        "resumed_at_step": saved + 1,
        "same_bits": first == again,
    }


def trees(runner: Runner, _earlier: Results) -> dict:
    """Answers to one prompt: the same losses with it shared, sliced or neither, and the gains."""
    model = REDUCED if runner.reduced else BILLION._replace(layers=4, global_batch_size=32)
    draw = random.Random(0)
    steps = model.steps // 2

    def tokens(most: int) -> list[int]:
        return draw.choices(range(1, model.vocab), k=draw.randint(most * 3 // 4, most))

    prompt = tokens(model.seq_len * 3 // 4)
    answers = (tokens(model.seq_len // 4) for _ in range(2 * steps * model.global_batch_size))
    records = ({"input_ids": prompt + a, "labels": [-100] * len(prompt) + a} for a in answers)
    (runner.scratch / "answers.jsonl").write_text("\n".join(map(json.dumps, records)))
    job = (*_sizes(model), f"train.steps={steps}", "data.path=answers.jsonl", "partition=analytic")
    variants = {
        "unshared": "schedule.share_prefixes=false",
        "shared": "schedule.share_prefixes=true",
        "sliced": f"train.micro_batch_tokens={model.seq_len // 2}",  # less than the prompt
    }
    for name, override in variants.items():
        runner.stagewise(name, *job, override)
    plain = _losses(runner.scratch / "unshared")
    unshared = _summary(runner.scratch / "unshared")

    def figures(name: str) -> dict:
        ours = _losses(runner.scratch / name)
        pairs = zip(ours, plain, strict=True)
        if not all(math.isclose(a, b, rel_tol=_GPU_REPEAT_TOLERANCE) for a, b in pairs):
            raise Failed(f"The losses were {ours} with a {name} prompt, and otherwise {plain}.")
        summary = _summary(runner.scratch / name)
        return {
            "token_ratio": unshared["train/computed_tokens"] / summary["train/computed_tokens"],
            "speed_ratio": summary["train/tokens_per_s"] / unshared["train/tokens_per_s"],
            "peak_memory_gib": summary["stage/0/peak_memory_gib"],
            "planned_memory_gib": summary["stage/0/predicted_memory_gib"],
        }

    return figures("shared") | {f"sliced_{key}": value for key, value in figures("sliced").items()}


def billion(runner: Runner, _earlier: Results) -> dict:
    import numpy as np

    model = REDUCED if runner.reduced else BILLION
    count = model.steps * model.global_batch_size * (model.seq_len + 1)
    tokens = np.random.default_rng(0).integers(model.vocab, size=count, dtype=np.uint32)
    np.save(runner.scratch / "tokens.npy", tokens)
    batch = f"train.micro_batch_size={model.micro_batch_size}", f"train.steps={model.steps}"
    runner.stagewise("billion", *_sizes(model), *batch, "data.path=tokens.npy")
    summary = _summary(runner.scratch / "billion")
    step_tokens = model.global_batch_size * model.seq_len
    return {
        "tokens_per_s": summary["train/tokens_per_s"],
        "planned_tokens_per_s": step_tokens / summary["train/predicted_step_s"],
        "peak_memory_gib": summary["stage/0/peak_memory_gib"],
        "planned_memory_gib": summary["stage/0/predicted_memory_gib"],
        "reserved_memory_gib": summary.get("stage/0/reserved_memory_gib"),
        "mfu": summary.get("train/mfu"),
    }


def attention(runner: Runner, _earlier: Results) -> dict:
    runner.python("-m", "benchmarks.gpu_check.attention", "cpu" if runner.reduced else "cuda")
    return json.loads((runner.scratch / "attention.json").read_text())


def transformers_loop(runner: Runner, earlier: Results) -> dict:
    runner.python("-m", "benchmarks.gpu_check.plain_loop", "cpu" if runner.reduced else "cuda")
    plain, ours = (
        json.loads((runner.scratch / "plain.json").read_text()),
        earlier.get("billion", {}),
    )
    for key in ("tokens_per_s", "peak_memory_gib"):
        if ours.get(key) and plain[key]:
            plain[f"stagewise_{key}_ratio"] = ours[key] / plain[key]
    return plain


PARTS = (
    Part("doctor", 5, doctor),
    Part("verify", 4, verify),
    Part("cuda_tests", 12, cuda_tests),
    Part("pipeline", 4, pipeline),
    Part("resume", 7, resume),
    Part("billion", 9, billion),
    Part("trees", 11, trees),
    Part("attention", 2, attention),
    Part("transformers_loop", 5, transformers_loop),
)


def _sizes(model: Model) -> tuple[str, ...]:
    """A job on one device."""
    shape = ("layers", "hidden", "heads", "kv_heads", "mlp", "vocab")
    return (
        *(f"model.{key}={getattr(model, key)}" for key in shape),
        *(f"train.global_batch_size={model.global_batch_size}", f"data.seq_len={model.seq_len}"),
        *("model.tie_embeddings=true", "mesh=single", "train.precision=bf16", "optim.lr=1e-4"),
        "checkpoint.enabled=false",
    )


def _small(runner: Runner) -> tuple[str, ...]:
    """A small model on documents so short that every sequence holds several."""
    seq_len, draw = (32 if runner.reduced else 512), random.Random(0)
    words = ["ferry", "leaves", "the", "harbour", "at", "noon", "and", "returns"]
    texts = (" ".join(draw.choices(words, k=draw.randint(1, seq_len // 16))) for _ in range(2000))
    lines = (json.dumps({"text": text}) + "\n" for text in texts)
    if not (path := runner.scratch / "documents.jsonl").exists():
        path.write_text("".join(lines))
    return (*_SMALL, f"data.seq_len={seq_len}")


def _two_ranks(runner: Runner) -> tuple[str, ...]:
    return (*_small(runner), "mesh.pp=2", "hardware.devices=2", "memory.budget_gib=2")


def _losses(folder: Path) -> list[float]:
    path = folder / "metrics.jsonl"
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line)["train/loss"] for line in whole_lines]


def _summary(folder: Path) -> dict:
    return json.loads((folder / "summary.json").read_text())
