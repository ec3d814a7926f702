"""Runs `verify` in bf16 on seeded, random, tiny layouts of sound code, and counts false alarms."""

import argparse
import os
import random

from tests import cases
from tests.pool import Ranks
from trainer.schedule.registry import NAMES

MESHES = [(1, 1, 4), (2, 1, 2), (1, 2, 2), (2, 2, 1), (4, 1, 1), (1, 4, 1)]


def layout(seed: int) -> str:
    choose = random.Random(seed).choice
    (pp, tp, dp), family = choose(MESHES), choose(["llama", "qwen2", "qwen3", "gpt2"])
    return (
        f"train.precision=bf16 train.seed={seed} mesh.pp={pp} mesh.tp={tp} mesh.dp={dp} "
        f"mesh.sequence_parallel={choose(['true', 'false'])} model.family={family} "
        f"model.kv_heads={4 if family == 'gpt2' else choose([1, 2, 4])} "
        f"model.layers={choose([1, 2]) if pp < 4 else 3} model.hidden={choose([16, 32, 64])} "
        f"model.tie_embeddings={choose(['true', 'false'])} model.dropout={choose([0, 0, 0.1])} "
        f"lora.rank={choose([0, 0, 0, 2])} data.seq_len={choose([4, 4, 8, 32])} "
        f"schedule={choose(NAMES) if pp < 4 and seed % 2 else '1f1b'} "
        f"schedule.microbatches={choose([1, 2, 3])} train.micro_batch_size={choose([1, 2])} "
        f"memory={choose(['none', 'selective', 'recompute'])}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first case's seed")
    options = parser.parse_args()
    os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    ranks, shares = Ranks(4), []
    for seed in range(options.first, options.first + options.cases):
        worst = max(ranks.run(cases.checks, layout(seed))[0], key=lambda check: check.share)
        shares.append(worst.share)
        if worst.share > 0.8:
            print(f"{worst.share:.2f} of the tolerance: {worst}\n  {layout(seed)}", flush=True)
    ranks.close()
    alarms = sum(share > 1 for share in shares)
    print(f"{alarms} false alarms in {len(shares)}; at most {max(shares):.2f} of the tolerance.")


if __name__ == "__main__":
    main()
