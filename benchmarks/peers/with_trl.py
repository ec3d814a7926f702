"""TRL's `SFTTrainer` and `DPOTrainer`, with a replica of the library's model on each rank."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
import trl
from datasets import Dataset, load_from_disk

from benchmarks.peers.job import Job, Result
from benchmarks.peers.packing import step_documents
from benchmarks.peers.search import RACE_STEPS, fastest, remembered
from trainer.backends.backend import backend_of
from trainer.data.documents import Document
from trainer.data.prepare import open_data
from trainer.data.sequences import IGNORED
from trainer.errors import InputError
from trainer.hub.exported_config import builtin_source
from trainer.hub.names import hub_tensors


class TrlSetup(NamedTuple):
    """On a CPU, one example at a time is usually fastest, since it needs little padding."""

    examples: int = 1  # in a microbatch
    attention: str = "sdpa"

    def __str__(self) -> str:
        return f"{self.examples} a microbatch, {self.attention}"


def library_model(job: Job, attention: str = "sdpa") -> transformers.PreTrainedModel:
    """The job's model with its first weights."""
    settings = builtin_source(job.model, job.longest_document)["config"]
    config = transformers.AutoConfig.for_model(**settings | {"use_cache": False})
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation=attention
    )
    fresh = backend_of(job.model).initialize(job.config, range(len(job.model.units)))[1]
    state = model.state_dict()
    for name, tensor in hub_tensors(job.model).items():
        stacked = torch.cat([fresh(param, param.shard()) for param in tensor.params])
        state[name].copy_(stacked.T if tensor.transposed else stacked)
    return model


def common_settings(job: Job, steps: int, examples: int, setup: TrlSetup) -> dict[str, Any]:
    """The job's mathematics, for steps of so many examples."""
    optim = job.config.optim
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # or accelerate chooses its own
    return {
        "output_dir": tempfile.gettempdir(),
        "use_cpu": job.world.device.type == "cpu",
        "bf16": job.config.train.precision == "bf16",
        "gradient_checkpointing": False,
        "max_length": None,
        "per_device_train_batch_size": setup.examples,
        "gradient_accumulation_steps": examples // job.world.size // setup.examples,
        "train_sampling_strategy": "sequential",
        "ddp_find_unused_parameters": False,
        "max_steps": steps,
        "optim": "adamw_torch_fused",
        "learning_rate": optim.lr,
        "lr_scheduler_type": "constant",
        "adam_beta1": optim.betas[0],
        "adam_beta2": optim.betas[1],
        "adam_epsilon": optim.eps,
        "weight_decay": optim.weight_decay,
        "max_grad_norm": optim.clip,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


class InTurns(transformers.TrainerCallback):
    """Runs a trainer's own loop on a thread, which waits after each step for its next turn."""

    def __init__(self, trainer: transformers.Trainer) -> None:
        self._turns: SimpleQueue[None] = SimpleQueue()
        self._results: SimpleQueue[Result | None] = SimpleQueue()
        self._threads = torch.get_num_threads()
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(self)
        self._training = ThreadPoolExecutor(1).submit(self._train, trainer)
        self._training.add_done_callback(lambda _: self._results.put(None))

    def _train(self, trainer: transformers.Trainer) -> None:
        torch.set_num_threads(self._threads)
        self._turns.get()
        trainer.train()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" in logs:
            self._results.put(Result(float(logs["loss"]), float(logs["grad_norm"])))
            self._turns.get()

    def step(self, number: int) -> Result:
        self._turns.put(None)
        return self._results.get() or self._training.result()


def with_trl(job: Job, steps: int, search_again: bool) -> tuple[InTurns, TrlSetup]:
    """The ranks take records in turn, so a step's are sorted to give each the same work."""
    steps = max(steps, RACE_STEPS) + 1  # a trainer reads ahead
    data = open_data(job.config, job.model.vocab)[0]
    size = job.plan.layout.global_batch_size
    by_step = [step_documents(data, step, size) for step in range(1, steps + 1)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.config.data.tokenizer)
    if job.config.loss.kind == "dpo":
        return _best_dpo(job, by_step, tokenizer, search_again)
    return _sft(job, by_step, tokenizer), TrlSetup()


def _sft(job: Job, by_step: list[list[Document]], tokenizer: Any) -> InTurns:
    count = len(by_step[0])
    if count % job.world.size or any(len(documents) != count for documents in by_step):
        raise InputError(
            "TRL needs the same number of documents on each rank and in each step. Use a "
            "data.seq_len that holds one chat, and a global batch that the ranks divide."
        )
    records = []
    for documents in by_step:
        for each in sorted(documents, key=lambda document: len(document.tokens)):
            labels = np.where(each.trained, each.tokens, IGNORED)
            records.append({"input_ids": each.tokens, "labels": labels})
    settings = common_settings(job, len(by_step), count, TrlSetup())
    trainer = trl.SFTTrainer(
        library_model(job),
        trl.SFTConfig(**settings, dataset_kwargs={"skip_prepare_dataset": True}),
        train_dataset=Dataset.from_list(records),
        processing_class=tokenizer,
    )
    return InTurns(trainer)


def _best_dpo(
    job: Job, by_step: list[list[Document]], tokenizer: Any, search_again: bool
) -> tuple[InTurns, TrlSetup]:
    """The reference is computed before the first step, as Stagewise's is."""
    size = job.plan.layout.global_batch_size
    own, left_over = divmod(size, job.world.size)
    if left_over:
        raise InputError("TRL needs a train.global_batch_size that the ranks divide.")
    pairs = _shared_pairs(job, by_step, tokenizer)

    def build(setup: TrlSetup) -> InTurns:
        settings = common_settings(job, len(by_step), size, setup)
        options = trl.DPOConfig(
            **settings, beta=job.config.loss.beta, precompute_ref_log_probs=True
        )
        model = library_model(job, setup.attention)
        return InTurns(
            trl.DPOTrainer(model, args=options, train_dataset=pairs, processing_class=tokenizer)
        )

    def search() -> TrlSetup:
        setups = [TrlSetup(n) for n in range(1, own + 1) if own % n == 0]
        heat: dict[TrlSetup, Any] = {}
        for setup in (*setups, TrlSetup(attention="eager")):
            heat[setup] = build(setup)
            heat[setup].step(1)
        return next(iter(fastest(job, heat, "trl: {}".format)))

    key = trl.__version__, transformers.__version__, [len(each.tokens) for each in by_step[0]]
    best = TrlSetup(*remembered(job, key, search_again, search))
    return build(best), best


def _shared_pairs(job: Job, by_step: list[list[Document]], tokenizer: Any) -> Dataset:
    """The pairs as texts. TRL's ranks pass the reference on through a file beside the data set."""
    records = []
    for documents in by_step:
        pairs = zip(documents[::2], documents[1::2], strict=True)
        for chosen, rejected in sorted(pairs, key=lambda pair: max(len(d.tokens) for d in pair)):
            parts = {
                "prompt": chosen.tokens[~chosen.trained],
                "chosen": chosen.tokens[chosen.trained],
                "rejected": rejected.tokens[rejected.trained],
            }
            records.append({name: tokenizer.decode(ids) for name, ids in parts.items()})
    folder = Path(job.config.run.dir, "trl")
    if job.world.rank == 0 and not folder.exists():
        Dataset.from_list(records).save_to_disk(folder)
    job.world.barrier()
    return load_from_disk(folder)
