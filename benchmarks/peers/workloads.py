"""What is trained."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.peers.chats import ChatShape, Words, write_chats, write_tokenizer
from trainer.config.compose import compose
from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.training.describe import describe
from trainer.training.preflight import ready

_LLAMA = (
    "model.vocab=16384 model.hidden=256 model.heads=4 model.mlp=704 model.layers=12 "
    "data.seq_len=256"
)
WORKLOADS = {
    "llama": _LLAMA,
    "packed": "model.vocab=4096 model.hidden=192 model.heads=3 model.mlp=512 model.layers=8 "
    "data.seq_len=512 data.document_mask=true data.eos_id=0",
    "moe": "model=tiny_moe model.vocab=8192 model.hidden=256 model.heads=4 model.layers=6 "
    "model.experts=8 model.experts_per_token=2 model.expert_mlp=352 data.seq_len=256",
    "agent": "model.vocab=4096 model.hidden=256 model.heads=4 model.mlp=704 model.layers=6 "
    "data.seq_len=512 data.max_len=16384 train.global_batch_size=8",
    "straggler": f"{_LLAMA} partition.rebalance=true",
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
SLOWDOWNS = {"straggler": 1.6}  # of the last rank, once every contender is tuned
# W&B's processes would slow everybody.
_COMMON = "mesh.pp=2 mesh.tp=1 mesh.ep=1 optim.lr=3e-4 wandb.mode=disabled"
_ROWS = "train.micro_batch_size=1 schedule.microbatches=8 data.document_mask=false"
_TOKENS = 2**20
_DOCUMENT_SPREAD = 1.0  # the standard deviation of the logarithm of a document's length


def write_tokens(path: Path, vocab: int, eos_id: int | None, median_length: float) -> None:
    """As in text, some tokens are frequent. The loss then falls fast, and shows a wrong update.

    With an `eos_id`, that token ends documents of log-normal length and stands nowhere else.
    """
    rng, weights = np.random.default_rng(0), 1 / np.arange(1, vocab + 1)
    if eos_id is not None:
        weights[eos_id] = 0
    tokens = rng.choice(vocab, _TOKENS, p=weights / sum(weights))
    if eos_id is not None:
        lengths = rng.lognormal(np.log(median_length), _DOCUMENT_SPREAD, _TOKENS // 2)
        ends = np.cumsum(np.maximum(2, lengths.astype(int)))
        tokens[ends[ends < _TOKENS]] = eos_id
    np.save(path, tokens)


def configure(
    workload: str, overrides: Sequence[str], folder: Path, chats: ChatShape | None = None
) -> Config:
    """`folder` gets the data and the run's files."""
    has_chats = workload == "agent"
    path = folder / ("chats.jsonl" if has_chats else "tokens.npy")
    form = [f"data.tokenizer={folder / 'tokenizer'}"] if has_chats else _ROWS.split()
    given = [f"data.path={path}", f"run.dir={folder / 'run'}"]
    config = compose([*_COMMON.split(), *form, *WORKLOADS[workload].split(), *given, *overrides])
    model = describe(config)
    if config.model.kind == "custom" or config.lora.rank or config.model.dropout:
        raise InputError("The peers' layers have no model=custom, lora.rank or model.dropout.")
    if has_chats and model.experts:
        raise InputError("The peers' routers know no documents. Use a dense model for chats.")
    if has_chats:
        words = Words(model.vocab)
        write_tokenizer(folder / "tokenizer", words)
        write_chats(path, words, chats or ChatShape())
    else:
        write_tokens(path, model.vocab or 256, config.data.eos_id, config.data.seq_len / 4)
    config = ready(config, None)
    mesh = Mesh.of(config.mesh)
    if mesh.pp == 1 or (mesh.tp, mesh.cp, mesh.ep) != (1, 1, 1):
        raise InputError(
            "The peers are plain pipelines. Use mesh.pp=2 or more, mesh.tp=1, mesh.cp=1 and "
            "mesh.ep=1."
        )
    return config
