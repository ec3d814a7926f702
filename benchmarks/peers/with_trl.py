"""TRL's `SFTTrainer`, with a replica of the library's model on each rank."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
import transformers
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from benchmarks.peers.job import Job, Result
from benchmarks.peers.packing import step_documents
from trainer.backends.backend import backend_of
from trainer.data.prepare import open_data
from trainer.data.sequences import IGNORED
from trainer.errors import InputError
from trainer.hub.exported_config import builtin_source
from trainer.hub.names import hub_tensors


def library_model(job: Job) -> transformers.PreTrainedModel:
    """The job's model with its first weights."""
    settings = builtin_source(job.model, job.longest_document)["config"]
    config = transformers.AutoConfig.for_model(**settings | {"use_cache": False})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    fresh = backend_of(job.model).initialize(job.config, range(len(job.model.units)))[1]
    state = model.state_dict()
    for name, tensor in hub_tensors(job.model).items():
        stacked = torch.cat([fresh(param, param.shard()) for param in tensor.params])
        state[name].copy_(stacked.T if tensor.transposed else stacked)
    return model


def common_settings(job: Job, steps: int, microbatches: int) -> dict[str, Any]:
    """The job's mathematics. On a CPU, one example at a time is fastest, since it needs no mask."""
    optim = job.config.optim
    return {
        "output_dir": tempfile.gettempdir(),
        "use_cpu": job.world.device.type == "cpu",
        "bf16": job.config.train.precision == "bf16",
        "gradient_checkpointing": False,
        "max_length": None,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": microbatches,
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


def with_trl(job: Job, steps: int) -> InTurns:
    """The ranks take records in turn, so a step's are sorted to give each the same work."""
    data = open_data(job.config, job.model.vocab)[0]
    size = job.plan.layout.global_batch_size
    by_step = [step_documents(data, step, size) for step in range(1, steps + 2)]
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
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # or accelerate chooses its own
    settings = common_settings(job, steps + 1, count // job.world.size)
    trainer = SFTTrainer(
        library_model(job),
        SFTConfig(**settings, dataset_kwargs={"skip_prepare_dataset": True}),
        train_dataset=Dataset.from_list(records),
        processing_class=transformers.AutoTokenizer.from_pretrained(job.config.data.tokenizer),
    )
    return InTurns(trainer)
