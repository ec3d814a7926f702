"""What a model costs when `transformers` computes it.

python -m benchmarks.library [speed] [loading] [drawing] [quantized] [memory] [planning]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.learning.finetune import RECIPE, ROOT, WAYS
from benchmarks.turns import Turns, take_turns, time_ratios
from tests.pool import Ranks
from tests.resident import status_bytes
from trainer.config.compose import compose
from trainer.nn.quantized import bitsandbytes
from trainer.parallel.world import World
from trainer.training.preflight import preflight, ready

_WIDE = {"hidden_size": 512, "vocab_size": 8192, "num_hidden_layers": 8}
_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
UNLIKE: dict[str, dict[str, Any]] = {
    "gemma2": _WIDE | _HEADS | {"intermediate_size": 1536, "sliding_window": 128},
    "qwen3_5_text": _WIDE
    | _HEADS
    | {"intermediate_size": 1536, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "mixtral": _WIDE | _HEADS | {"intermediate_size": 512},
}
_27B = {"num_key_value_heads": 16, "num_attention_heads": 32, "intermediate_size": 21504}
LARGE = {
    "gemma3": _27B | {"num_hidden_layers": 62, "hidden_size": 5376, "head_dim": 128},
    "qwen3_5": {
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
    },
}


def _on_ranks(size: int, function: Any, *args: Any) -> list[Any]:
    ranks = Ranks(size)
    try:
        return ranks.run(function, *args, deadline_s=1200)
    finally:
        ranks.close()


def _session(world: World, overrides: list[str]) -> tuple[Any, Any]:
    from trainer.training.session import Session, shared_plan

    config, model = preflight(compose(overrides), world.size)
    plan = shared_plan(config, model, world)
    return Session(config, model, plan.layout, world), plan


@contextmanager
def _published(kind: str, **sizes: Any) -> Iterator[list[str]]:
    """The overrides that train a model with random weights in bf16, on random tokens."""
    import numpy as np
    import transformers

    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.AutoConfig.for_model(kind, **UNLIKE[kind] | sizes)
        transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
        np.save(f"{folder}/tokens.npy", np.random.default_rng(0).integers(3, 8192, 10**5))
        yield [
            f"model.pretrained={folder}",
            f"data.path={folder}/tokens.npy",
            "data.eos_id=2",
            "model.backend=transformers",
        ]


def _race(world: World, overrides: list[str]) -> dict[str, Turns]:
    from trainer.training.rate import learning_rate

    backends = "native", "transformers"
    sessions = {
        name: _session(world, [*overrides, f"model.backend={name}"])[0] for name in backends
    }

    def loss(name: str, step: int) -> float:
        session = sessions[name]
        return session.step(step, learning_rate(session.config.optim, step, 12, 2)).loss

    return take_turns(backends, loss, 11, world)


def speed() -> None:
    """The manual's fine-tuning example with both backends, which take turns step by step."""
    os.chdir(ROOT)
    ready(compose(overrides := [*RECIPE, *WAYS["full"]]))
    native, library = _on_ranks(2, _race, overrides)[0].values()
    pairs = zip(native.results, library.results, strict=True)
    ratios = sorted(time_ratios(native, library))
    print(f"The losses differ by at most {max(abs(a - b) for a, b in pairs):.1e}.")
    print(f"Speed over the native one: {median(ratios):.2f} ({ratios[0]:.2f}-{ratios[-1]:.2f}).")


def _start(world: World, overrides: list[str]) -> tuple[Any, int]:
    """A session, and by how many bytes resident memory grew at most while it started."""

    preflight(compose(overrides), world.size)  # the imports belong to the interpreter
    bitsandbytes()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = status_bytes("VmRSS")
    return _session(world, overrides)[0], status_bytes("VmHWM") - before


def _growth(world: World, overrides: list[str]) -> float:
    session, growth = _start(world, overrides)
    return growth / session.engine.memory.resident_bytes


def loading() -> None:
    """Each rank's peak growth in resident memory while it starts, over its own state."""
    with _published("mixtral", num_hidden_layers=16, intermediate_size=2048) as model:
        for options in ("fp32", "bf16", "bf16 lora.rank=8"):
            run = f"mesh.pp=2 partition=analytic data.seq_len=16 train.precision={options}"
            ratios = _on_ranks(2, _growth, [*model, *run.split()])
            print(f"{options}:", *(f"{ratio:.2f}" for ratio in ratios), flush=True)


def drawing() -> None:
    """The same for `model.config`, whose ranks draw their weights."""
    from tests.transformers_backend.tiny import default_settings

    experts = {"n_routed_experts": 16, "moe_intermediate_size": 256, "num_experts_per_tok": 2}
    experts |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    latent = {"q_lora_rank": 128, "kv_lora_rank": 64, "num_key_value_heads": 8}
    dense = _WIDE | _HEADS | {"intermediate_size": 1536}
    models = {
        "deepseek_v3": dense | experts | latent,
        "glm4_moe": dense | experts,
        "qwen3_5_text": UNLIKE["qwen3_5_text"],
        "gemma3_text": dense,
    }
    for kind, sizes in models.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(default_settings(kind, **sizes)))
            run = f"model.config={folder} mesh.pp=2 mesh.dp=2 partition=analytic data.seq_len=16"
            run += " data.tokenizer=bytes" + " mesh.ep=2" * ("n_routed_experts" in sizes)
            ready(compose(run.split()))
            ratios = _on_ranks(4, _growth, run.split())
            print(f"{kind}:", *(f"{ratio:.2f}" for ratio in ratios), flush=True)


def _base(world: World, overrides: list[str]) -> str:
    session, growth = _start(world, overrides)
    params, frozen = preflight(compose(overrides))[1].params, session.engine.store.frozen()
    layers = [name for name in frozen if "layers." in name]
    held = sum(tensor.nbytes for name in layers for tensor in frozen[name].values())
    share = held / sum(2 * params[name].numel for name in layers)
    whole = sum(2 * params[name].numel for name in frozen)
    return (
        f"the layers take {share:.3f} of their size in bf16. The base is {whole / 2**20:.0f} MiB "
        f"in bf16, and resident memory grew by at most {growth / 2**20:.0f} MiB while loading."
    )


def quantized() -> None:
    """The size of a base in 4 bits, and the peak while one rank loads all of it."""
    os.chdir(ROOT)
    run = "mesh.pp=1 partition=analytic train.precision=bf16 optim=sgd lora.rank=1"
    with _published("mixtral", num_hidden_layers=16, intermediate_size=2048) as mixtral:
        for name, model in {"SmolLM2": RECIPE, "Mixtral": [*mixtral, "data.seq_len=16"]}.items():
            for way in ("native none", "native nf4", "transformers nf4"):
                keys = "model.backend={} lora.quantize={}".format(*way.split())
                ready(compose(overrides := [*model, *f"{run} {keys}".split()]))
                print(f"{name}, {way}:", _on_ranks(1, _base, overrides)[0], flush=True)


def _peaks(world: World, overrides: list[str]) -> tuple[float, float]:
    session, plan = _session(world, overrides)
    session.step(1, 0.0)
    memory = session.engine.memory
    planned = plan.stages[session.engine.place.stage].memory_gib * 2**30
    return planned / memory.peak_bytes, 1 - memory.resident_bytes / memory.peak_bytes


def memory() -> None:
    """Each stage's planned memory over its measured peak, with the activations' share of that."""
    run = "mesh.pp=2 partition=analytic data.seq_len=1024 train.global_batch_size=3 optim=sgd"
    for kind in UNLIKE:
        with _published(kind, num_hidden_layers=4) as model:
            for options in ("schedule=1f1b memory=none", "schedule=zb_h1 memory=recompute"):
                found = _on_ranks(2, _peaks, [*model, *f"{run} {options}".split()])
                stages = (f"{ratio:.3f} ({share:.0%})" for ratio, share in found)
                print(f"{kind}, {options}:", *stages, flush=True)


def planning() -> None:
    """The whole command for a 27B model on 16 H100s: with an empty cache, and then again."""
    for kind, sizes in LARGE.items():
        with tempfile.TemporaryDirectory() as folder:
            settings = {"model_type": kind, "text_config": sizes}
            Path(folder, "config.json").write_text(json.dumps(settings))
            job = f"model.pretrained={folder} hardware=h100 hardware.devices=16 data.seq_len=8192"
            command = [sys.executable, "-m", "trainer", "plan", "--json", *job.split()]
            for cache in ("empty", "filled"):
                began, environment = time.perf_counter(), os.environ | {"STAGEWISE_CACHE": folder}
                mesh = json.loads(subprocess.check_output(command, env=environment))["mesh"]
                print(f"{kind}, {cache} cache: {time.perf_counter() - began:.1f} s, {mesh}")


if __name__ == "__main__":
    from benchmarks import library  # the ranks must find these functions under an importable name

    for name in sys.argv[1:] or ("speed", "loading", "drawing", "quantized", "memory", "planning"):
        getattr(library, name)()
