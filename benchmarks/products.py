"""Times our three matrix products beside torch's CPU back ends, at the workloads' shapes."""

import time
from statistics import median
from unittest.mock import patch

import torch

from benchmarks.turns import take_turns, time_ratios
from trainer.engine.startup import tune_process
from trainer.nn import matmul

# Tokens, inputs and outputs of attention, the MLP and a piece of the head.
SHAPES = {
    "llama": [(256, 256, 256), (256, 256, 704), (256, 704, 256), (128, 256, 16384)],
    "deep": [(128, 128, 128), (128, 128, 352), (128, 352, 128), (64, 128, 512)],
    "smollm2": [(64, 576, 192), (64, 576, 1536), (64, 1536, 576), (32, 576, 49152)],
    "tight": [(384, 128, 128), (384, 128, 352), (384, 352, 128), (192, 128, 1024)],
}
ROUNDS = 101
RULES = {
    "ours": matmul.uses_onednn,
    "MKL": lambda *_, **__: False,
    "oneDNN": lambda *_, **__: True,
}


def race(product, repeats: int) -> dict[str, float]:
    """Each back end's time over ours, as the median of rounds in which they take turns."""

    def work(name: str, _: int) -> None:
        with patch.object(matmul, "uses_onednn", RULES[name]):
            for _ in range(repeats):
                product()

    taken = take_turns(RULES, work, ROUNDS, clock=time.thread_time)
    return {name: median(time_ratios(own, taken["ours"])) for name, own in taken.items()}


def three_products(tokens: int, inputs: int, outputs: int) -> dict:
    x, grad = torch.randn(tokens, inputs), torch.randn(tokens, outputs)
    weight, total = torch.randn(outputs, inputs), torch.zeros(outputs, inputs)
    return {
        "F": lambda: matmul.forward_product(x, weight),
        "I": lambda: matmul.input_gradient(grad, weight),
        "W": lambda: matmul.add_weight_gradient(total, grad, x),
    }


def main() -> None:
    tune_process(local_ranks=2**20)  # one thread, as a rank of the workloads has
    print(f"The kind of AMD processor that the rule sees: {matmul.amd_generation()}.")
    print("Each back end's time over ours, as MKL/oneDNN:")
    ratios = []
    for workload, shapes in SHAPES.items():
        for tokens, inputs, outputs in shapes:
            repeats = max(1, 2**27 // (tokens * inputs * outputs))
            found = {
                n: race(f, repeats) for n, f in three_products(tokens, inputs, outputs).items()
            }
            ratios += [min(times["MKL"], times["oneDNN"]) for times in found.values()]
            cells = (f"{n} {t['MKL']:.2f}/{t['oneDNN']:.2f}" for n, t in found.items())
            print(f"{workload:8} {tokens:4} x {inputs:4} x {outputs:5}  ", *cells, flush=True)
    print(f"At worst, ours takes {1 / min(ratios):.2f} times the faster back end's time.")


if __name__ == "__main__":
    main()
