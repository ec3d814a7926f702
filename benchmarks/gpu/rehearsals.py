"""The fullest rank of large jobs, for one step on fake CUDA tensors.

The step has at most three microbatches for each stage, which fill the pipeline as any more would.

python -m benchmarks.gpu.rehearsals [NAME ...]
"""

import argparse
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from tests.rehearsal.runner import Runner, build_shim
from trainer.config.compose import compose
from trainer.planning.plan import Plan
from trainer.schedule import transfers
from trainer.schedule.registry import build
from trainer.training.preflight import plan_ahead, preflight

JOBS = {
    "dense": "model=llama3_70b hardware=h100 hardware.devices=64 train.global_batch_size=32",
    "nf4": "model=llama3_70b hardware=rtx3090 hardware.devices=4 lora.rank=32 lora.quantize=nf4 "
    "data.seq_len=2048",
    "offload": "model=llama3_70b hardware=a100_80g hardware.devices=8 memory.offload=optimizer "
    "data.seq_len=2048",
    "long": "model=llama3_70b hardware=h100 hardware.devices=64 data.seq_len=131072 "
    "train.global_batch_size=32",
    "experts": "model=qwen3_235b_a22b hardware=h100 hardware.devices=256 data.seq_len=4096 "
    "train.global_batch_size=2048",
}
MOST, MOST_DENSE = 1.05, 1.03  # the plan over the peak


def shortened(plan: Plan) -> Plan:
    whole, stages = plan.layout.schedule, plan.layout.mesh.pp
    schedule = build(whole.name, stages, min(whole.microbatches, 3 * stages), whole.chunks)
    programs = transfers.programs(schedule, plan.chunk_costs, plan.transfer_s)
    return replace(plan, layout=replace(plan.layout, schedule=schedule, programs=programs))


def passes(runner: Runner, name: str) -> bool:
    # The runner's process imports this module too, and must load its shim before torch.
    from tests.rehearsal.test_rehearsal import rehearse_plan

    plan, model = plan_ahead(compose(JOBS[name].split()))
    config = preflight(compose([*JOBS[name].split(), *plan.pins]), None)[0]
    gib, stage = max((each.memory_gib, n) for n, each in enumerate(plan.stages))
    ((faults, ratio),) = rehearse_plan(runner, config, model, shortened(plan), [stage])
    print(
        f"{name}: {plan.layout.mesh}, {plan.layout.schedule.name}, stage {stage}: the plan's "
        f"{gib:.1f} GiB are {ratio:.3f} times the peak",
        *faults,
        sep="\n  ",
        flush=True,
    )
    return not faults and ratio <= (MOST_DENSE if name == "dense" else MOST)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"among {', '.join(JOBS)}; all by default")
    names = parser.parse_args().names or JOBS
    with tempfile.TemporaryDirectory() as folder, closing(Runner(build_shim(Path(folder)))) as run:
        results = [passes(run, name) for name in names]
    return 0 if all(results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
