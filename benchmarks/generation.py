"""Greedy answers to 8 prompts, beside the `generate` of `transformers` on the same two cores.

python -m benchmarks.generation [STAGES ...]
"""

import sys
import time
from itertools import pairwise
from statistics import median
from typing import Any
from unittest.mock import patch

from benchmarks.turns import take_turns, time_ratios
from tests.pool import Ranks
from trainer.config.compose import compose
from trainer.parallel.world import World
from trainer.training.preflight import preflight

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [  # model-written
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper who has never seen a ship.",
    "Explain how a hash table works.",
    "Give me a recipe for lentil soup that takes under an hour and needs only one pot.",
    "What should I see in Lisbon?",
    "Write a Python function that merges two sorted lists, and explain its running time.",
    "Describe the water cycle to a child.",
    "I have a job interview tomorrow morning and I am nervous. How should I prepare this evening?",
]
_CORES = 2
_TOKENS = 48
_LONG_TOKENS = 320
_ROUNDS = 3


def _contest(world: World) -> list[str]:
    import torch
    import transformers

    from trainer.backends.backend import backend_of
    from trainer.engine.engine import Engine
    from trainer.training.generation.command import generation_layout
    from trainer.training.generation.decoder import Decoder, Request

    job = f"model.pretrained={MODEL} mesh.pp={world.size} train.precision=fp32 partition=analytic"
    config, model = preflight(compose(job.split()), world.size)
    layout = generation_layout(config, model, world)

    def weights(fresh: Any) -> Any:
        return backend_of(model).first_weights(config.model, fresh)

    engine = Engine(config, model, layout, world, weights, trains=False)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    turns = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    prompts = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    padded = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
    load: Any = transformers.AutoModelForCausalLM.from_pretrained
    library = None if world.rank else load(MODEL, dtype=torch.float32)

    def ours(tokens: int) -> list[list[int]]:
        torch.set_num_threads(_CORES // world.size)
        return Decoder(config, model, engine, [Request(p, tokens) for p in prompts], []).answers()

    def work(contender: str, number: int) -> Any:
        """Neither stops early, so both make the same number of tokens."""
        if contender == "ours":
            return ours(_TOKENS)
        if library is None:
            return None
        torch.set_num_threads(_CORES)
        made = library.generate(
            **padded, max_new_tokens=_TOKENS, do_sample=False, eos_token_id=None
        )
        return made[:, -_TOKENS:].tolist()

    taken = take_turns(["ours", "library"], work, _ROUNDS, world)
    ratios = time_ratios(taken["library"], taken["ours"])
    rate = len(PROMPTS) * _TOKENS / median(taken["ours"].seconds)
    lines = [
        f"mesh.pp={world.size}: {rate:.0f} tokens/s, {median(ratios):.2f} "
        f"({min(ratios):.2f}–{max(ratios):.2f}) of the library's speed. "
        f"The same tokens: {taken['ours'].results == taken['library'].results}"
    ]
    if world.size == 1:
        ends_s = []

        def timed(*args: Any) -> Any:
            ends_s.append(time.perf_counter())
            return forwards(*args)

        forwards = Engine.forwards
        with patch.object(Engine, "forwards", timed):
            ours(_LONG_TOKENS)
        each_ms = [1e3 * (end - start) for start, end in pairwise(ends_s)]
        lines.append(
            f"A turn takes {median(each_ms[5:35]):.0f} ms at token 20, and "
            f"{median(each_ms[-35:-5]):.0f} ms at token {_LONG_TOKENS - 20}."
        )
    return lines


def main() -> None:
    for stages in map(int, sys.argv[1:] or (1, 2)):
        ranks = Ranks(stages)
        try:
            print(*ranks.run(_contest, deadline_s=1200)[0], sep="\n", flush=True)
        finally:
            ranks.close()


if __name__ == "__main__":
    from benchmarks import generation  # the ranks must find its functions under an importable name

    generation.main()
