"""What is trained."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trainer.config.compose import compose
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.training.describe import describe
from trainer.training.preflight import ready

WORKLOADS = {
    "llama": "model.vocab=16384 model.hidden=256 model.heads=4 model.mlp=704 model.layers=12 "
    "data.seq_len=256",
    "deep": "model.vocab=512 model.hidden=128 model.heads=4 model.mlp=352 model.layers=48 "
    "data.seq_len=128",
    "smollm2": "model.vocab=49152 model.hidden=576 model.heads=9 model.kv_heads=3 model.mlp=1536 "
    "model.layers=30 model.tie_embeddings=true model.rope_theta=100000 data.seq_len=64 "
    "schedule.microbatches=4",
    "tight": "model.vocab=1024 model.hidden=128 model.heads=4 model.mlp=352 model.layers=12 "
    "data.seq_len=384 memory.budget_gib=0.04",
    "emulated4": "model=emulated model.layers=16 model.forward_ms=20 model.input_grad_ms=20 "
    "model.weight_grad_ms=20 mesh.pp=4",
    "emulated8": "model=emulated model.layers=16 model.forward_ms=30 model.input_grad_ms=30 "
    "model.weight_grad_ms=30 mesh.pp=8 schedule.microbatches=16",
}
# The peers' attention knows no document boundaries, and W&B's processes would slow everybody.
_COMMON = (
    "mesh.pp=2 mesh.tp=1 train.micro_batch_size=1 schedule.microbatches=8 optim.lr=3e-4 "
    "data.document_mask=false wandb.mode=disabled"
)
_TOKENS = 2**20


def configure(workload: str, overrides: Sequence[str], folder: Path) -> Config:
    """`folder` gets the data and the run's files."""
    tokens = folder / "tokens.npy"
    given = [f"data.path={tokens}", f"run.dir={folder / 'run'}"]
    config = compose([*_COMMON.split(), *WORKLOADS[workload].split(), *given, *overrides])
    model = describe(config)
    if model.kind == "custom" or config.lora.rank or config.model.dropout:
        raise InputError("The peers' layers have no model=custom, lora.rank or model.dropout.")
    # As in text, some tokens are frequent. The loss then falls fast, and shows a wrong update.
    weights = 1 / np.arange(1, (model.vocab or 256) + 1)
    np.save(
        tokens, np.random.default_rng(0).choice(len(weights), _TOKENS, p=weights / sum(weights))
    )
    config = ready(config, None)
    if config.mesh.pp == 1 or config.mesh.tp != 1:
        raise InputError(
            "The peers are pipelines without tp. Use mesh.pp=2 or more, and mesh.tp=1."
        )
    return config
