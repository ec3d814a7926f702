"""What is trained."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.peers.chats import (
    AnswersShape,
    ChatShape,
    Words,
    write_answers,
    write_chats,
    write_tokenizer,
)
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
_AGENT = "model.vocab=4096 model.hidden=256 model.heads=4 model.mlp=704 model.layers=6"
_EXAMPLES = "data.seq_len=512 data.max_len=16384"
# Three layers with the gated delta rule, and one with attention.
_TINY_QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
WORKLOADS = {
    "llama": _LLAMA,
    "packed": "model.vocab=4096 model.hidden=192 model.heads=3 model.mlp=512 model.layers=8 "
    "data.seq_len=512 data.document_mask=true data.eos_id=0",
    "moe": "model=tiny_moe model.vocab=8192 model.hidden=256 model.heads=4 model.layers=6 "
    "model.experts=8 model.experts_per_token=2 model.expert_mlp=352 data.seq_len=256",
    "agent": f"{_AGENT} {_EXAMPLES} train.global_batch_size=8",
    "hybrid": f"{_EXAMPLES} train.global_batch_size=8",
    "pairs": f"{_AGENT} {_EXAMPLES} loss=dpo train.global_batch_size=16",
    "rollouts": f"{_AGENT} {_EXAMPLES} loss=grpo train.global_batch_size=4",
    "long": f"{_AGENT} data.seq_len=2048 train.global_batch_size=1",
    "straggler": f"{_LLAMA} partition.rebalance=true",
    "slow_link": f"{_LLAMA} hardware=cpu hardware.devices_per_node=1",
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
ANSWERS = {"pairs": AnswersShape(384, 96), "rollouts": AnswersShape(384, 64, 8)}
_WITH_EXAMPLES = ("agent", "hybrid", *ANSWERS)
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


def _form(workload: str, folder: Path, steps: int) -> list[str]:
    """The overrides that come before the workload's own."""
    if workload == "long":  # fixed microbatches are never sliced
        return ["data.document_mask=false"]
    if workload not in _WITH_EXAMPLES:
        return _ROWS.split()
    form = [f"data.tokenizer={folder / 'tokenizer'}"]
    if workload in ANSWERS:  # the reference is computed for as many steps as the run has
        form += [f"train.steps={steps}", "data.shuffle=false"]
    if workload == "hybrid":
        (folder / "qwen3_5.json").write_text(json.dumps(_TINY_QWEN3_5))
        form.append(f"model.config={folder / 'qwen3_5.json'}")
    return form


def configure(
    workload: str,
    overrides: Sequence[str],
    folder: Path,
    chats: ChatShape | None = None,
    answers: AnswersShape | None = None,
    steps: int = 100,
) -> Config:
    """`folder` gets the data and the run's files. Pairs and rollouts last for so many `steps`."""
    has_chats = workload in _WITH_EXAMPLES
    path = folder / ("chats.jsonl" if has_chats else "tokens.npy")
    form = _form(workload, folder, steps)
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
        if workload in ANSWERS:
            count = steps * config.train.global_batch_size
            write_answers(path, words, answers or ANSWERS[workload], count, workload == "pairs")
        else:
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
