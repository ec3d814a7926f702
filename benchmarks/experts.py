"""Mixtures of experts: the layer's speed, the memory under ep, learning, and `verify` in full.

python -m benchmarks.experts speed|memory|learning|verify
"""

import argparse
from itertools import product
from statistics import fmean, median

from benchmarks.runs import train
from benchmarks.turns import take_turns, time_ratios
from tests import cases
from tests.pool import Ranks
from trainer.schedule.registry import NAMES

# Tokens, hidden size, an expert's width, experts, and experts per token.
SHAPES = [(256, 256, 256, 8, 2), (1024, 512, 192, 64, 8), (512, 512, 1792, 8, 2)]
_ROUNDS = 11


def speed() -> None:
    """One sparse layer's forward and backward on one core, with its norm and its residual."""
    import torch
    from transformers.models.qwen3_moe import modeling_qwen3_moe as library

    from trainer.backends.build import rank_context
    from trainer.engine.startup import tune_process
    from trainer.nn.batch import Batch
    from trainer.nn.gradients import accumulator, lay_end_to_end
    from trainer.nn.unit import unit_class
    from trainer.parallel.stopwatch import Stopwatch
    from trainer.parallel.tensor import TensorParallel

    tune_process(2**10)
    for tokens, hidden, width, experts, chosen in SHAPES:
        config, model = cases.resolve(
            f"mesh.pp=1 model=tiny_moe model.layers=1 model.hidden={hidden} data.seq_len={tokens} "
            f"model.expert_mlp={width} model.experts={experts} model.experts_per_token={chosen}",
            1,
        )
        cpu, spec = torch.device("cpu"), model.units[2]
        context = rank_context(config, model, [2], TensorParallel(Stopwatch(cpu)), cpu)
        ours = unit_class(spec)(spec, context)
        lay_end_to_end(list(ours.parameters()))
        ids = torch.ones(1, tokens, dtype=torch.long)
        layers = {"stagewise": lambda x, ours=ours, batch=Batch(ids, ids, ids): ours(x, batch)}  # noqa: B008
        sizes = {"num_experts": experts, "num_experts_per_tok": chosen, "norm_topk_prob": True}
        # batched_mm copies an expert's weights for each row, which fits only for a few tokens.
        for name in ("eager", "grouped_mm"):
            settings = library.Qwen3MoeConfig(
                hidden_size=hidden,
                moe_intermediate_size=width,
                experts_implementation=name,
                **sizes,
            )
            block, norm = library.Qwen3MoeSparseMoeBlock(settings), torch.nn.RMSNorm(hidden, 1e-5)
            for path, param in block.named_parameters():
                own = path.removeprefix("experts.").removesuffix(".weight") + ".weight"
                param.data.copy_(ours.own[own].data)
            layers[name] = lambda x, block=block, norm=norm: x + block(norm(x)[None])[0]
        x = torch.randn(tokens, hidden, requires_grad=True)

        def work(name, _, layers=layers, x=x, context=context) -> None:
            layers[name](x).square().sum().backward()
            context.step.collect()

        taken = take_turns(layers, work, _ROUNDS)
        torch.testing.assert_close(
            accumulator(ours.own["gate.weight"]), block.gate.weight.grad, rtol=1e-2, atol=1e-2
        )
        ratios = {
            name: round(median(time_ratios(own, taken["stagewise"])), 2)
            for name, own in taken.items()
        }
        print(
            f"{tokens} tokens, {hidden} x {width}, {chosen} of {experts}: time over ours {ratios}"
        )


def _held(world, overrides):
    config, model, plan = cases.planned(world, overrides)
    session = cases.session(world, overrides)
    peak = session.step(1, 1e-3).timings.totals.peak_bytes
    flats = [f for f in session.engine.store.optimizer.flats if f.bucket.axis != "replicas"]
    held = sum(flat.weights.nbytes + flat.gradients.nbytes for flat in flats)
    return held, peak, plan.stages[session.engine.place.stage].memory_gib * 2**30


def memory() -> None:
    ranks = Ranks(4)
    for ep, mode in product((1, 2, 4), ("none", "recompute")):
        job = f"model=tiny_moe model.hidden=192 model.expert_mlp=256 data.seq_len=128 memory={mode}"
        found = ranks.run(_held, f"{job} mesh.pp=1 mesh.dp=4 mesh.ep={ep}")
        held, peak, planned = map(max, zip(*found, strict=True))
        print(
            f"ep {ep}, memory={mode}: expert weights and gradients {held / 2**20:.1f} MiB, "
            f"peak {peak / 2**20:.1f} MiB, plan over peak {planned / peak:.3f}"
        )
    ranks.close()


def learning() -> None:
    for weight in (0.01, 0):
        job = f"model=tiny_moe model.router_loss={weight} mesh.pp=1 mesh.dp=2 mesh.ep=2"
        curves = train(job.split()).history.curves
        names = "train/loss", "train/router_loss", "stage/0/expert_imbalance"
        last = {name: round(fmean(curves[name].values[-20:]), 3) for name in names}
        steps = len(curves["train/loss"].steps)
        print(f"model.router_loss={weight}, the last 20 of {steps} steps: {last}")


def verify() -> None:
    from tests.engine.test_parity_axes import EIGHT, MOE, PRECISIONS, one_sided

    ranks, shares = Ranks(8), []
    jobs = [(cases.checks, ep) for ep in (1, 2, 4)] + [(one_sided, 4)]
    for (function, ep), name, precision in product(jobs, NAMES, PRECISIONS):
        job = f"{MOE} {EIGHT} mesh.ep={ep} schedule={name} train.precision={precision}"
        shares.append(max(check.share for check in ranks.run(function, job)[0]))
        print(f"{function.__name__}, ep {ep}, {name}, {precision}: {shares[-1]:.2f} of the limit")
    ranks.close()
    print(f"{sum(share <= 1 for share in shares)} of {len(shares)} match.")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, memory, learning, verify)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
