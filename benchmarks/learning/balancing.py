"""How evenly tiny mixtures load their experts, and when `dead_experts` appears.

    python -m benchmarks.learning.balancing [rates] [remedies] [healthy]

All runs start from a config, read the sample text, and share this one process.
"""

import json
import os
import shlex
import sys
import tempfile
from collections import deque
from pathlib import Path
from typing import NamedTuple

from tests.pool import Ranks

STEPS = 200
SHORT_RUN_RATE = 0.01
_SIZES = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 3}
_SIZES |= {"vocab_size": 264, "num_experts_per_tok": 2, "bos_token_id": None, "eos_token_id": 256}
MODELS = {
    "deepseek": _SIZES
    | {"model_type": "deepseek_v3", "first_k_dense_replace": 1, "n_routed_experts": 8}
    | {"n_group": 1, "topk_group": 1, "q_lora_rank": 32, "kv_lora_rank": 16}
    | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16},
    "qwen": _SIZES | {"model_type": "qwen3_moe", "num_experts": 8, "head_dim": 32},
}
RUN = (
    "mesh=single partition=analytic memory=none data.tokenizer=bytes data.seq_len=64 "
    "train.global_batch_size=8 train.micro_batch_size=8 optim.lr=3e-3 optim.warmup_steps=10"
)


class Outcome(NamedTuple):
    loss: float  # this and the loads are those of the last 20 steps
    busiest: float  # over its layer's mean
    idlest: float
    flagged_steps: list[int]  # after which the finding stood
    remedy: list[str]  # of the last of those

    def __str__(self) -> str:
        steps = self.flagged_steps
        finding = f"after {len(steps)} steps, from {steps[0]} to {steps[-1]}" if steps else "never"
        return (
            f"loss {self.loss:.3f}, loads {self.idlest:.2f} to {self.busiest:.2f} of the mean, "
            f"dead_experts {finding}"
        )


def _train(world, overrides):
    from trainer.config.compose import compose
    from trainer.diagnosis.dead_experts import ExpertLoads
    from trainer.schedule.records import StepRecord
    from trainer.training.preflight import preflight
    from trainer.training.rate import learning_rate
    from trainer.training.session import Session, shared_plan

    config, model = preflight(compose(overrides), 1)
    layout = shared_plan(config, model, world).layout
    session = Session(config, model, layout, world)
    loads = ExpertLoads(config, model, layout.mesh)
    latest = deque(maxlen=20)
    flagged = {}
    for step in range(1, config.train.steps + 1):
        lr = learning_rate(config.optim, step, config.train.steps, layout.global_batch_size)
        latest.append(result := session.step(step, lr))
        ranks = (result.timings.totals,)
        loads.observe(StepRecord(step, result.loss, result.grad_norm, lr, 0, False, ranks, None))
        if dead := loads.dead():
            flagged[step] = dead.overrides
    shares = [share for layer in loads.shares().values() for share in layer]
    loss = sum(result.loss for result in latest) / len(latest)
    remedy = flagged[max(flagged)] if flagged else []
    return Outcome(loss, max(shares), min(shares), list(flagged), remedy)


def main(parts: list[str]) -> None:
    ranks = Ranks(1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STAGEWISE_CACHE"] = folder
        for name, settings in MODELS.items():
            Path(folder, f"{name}.json").write_text(json.dumps(settings))

        def run(name: str, *overrides: str) -> Outcome:
            job = [f"model.config={folder}/{name}.json", *RUN.split(), f"train.steps={STEPS}"]
            outcome = ranks.run(_train, [*job, *overrides], deadline_s=3600)[0]
            print(f"{name} {shlex.join(overrides)}: {outcome}", flush=True)
            return outcome

        if "rates" in parts:
            run("deepseek", f"model.router_bias_rate={SHORT_RUN_RATE}")
            run("deepseek")
        if "remedies" in parts:
            for name, key in ("deepseek", "router_bias_rate"), ("qwen", "router_loss"):
                if remedy := run(name, f"model.{key}=0").remedy:
                    run(name, *remedy)
        if "healthy" in parts:
            balanced = [("deepseek", f"model.router_bias_rate={SHORT_RUN_RATE}")]
            # Under a weight of 0.01, some of Qwen's experts do die in so short a run.
            balanced += [("qwen", "model.router_loss=0.1")]
            outcomes = [
                run(*job, f"train.seed={seed}", "train.steps=60")
                for job in balanced
                for seed in range(1, 11)
            ]
            flagged = sum(bool(outcome.flagged_steps) for outcome in outcomes)
            print(f"{flagged} of {len(outcomes)} healthy runs had the finding after any step.")
    ranks.close()


if __name__ == "__main__":
    main(sys.argv[1:] or ["rates", "remedies", "healthy"])
