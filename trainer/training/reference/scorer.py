"""The model whose log-probabilities a loss reads: the run's first weights, or a teacher."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from trainer.backends.choice import chosen_backend
from trainer.checkpoint.manifest import MANIFEST
from trainer.config.schema import (
    Config,
    DataConfig,
    LoraConfig,
    MemoryConfig,
    ModelConfig,
    ScheduleConfig,
)
from trainer.data.limits import document_limit
from trainer.data.tokenizer import HuggingFace, Tokenizer, load_tokenizer
from trainer.errors import InputError
from trainer.hub.files import config_file, fetch_weights, local_folder, refuse_adapter
from trainer.losses.distill import TopK
from trainer.losses.registry import loss_of
from trainer.models.units import ModelSpec
from trainer.training.describe import describe


@dataclass(frozen=True)
class Scorer:
    """`config` has the model and the job's devices, and nothing of its data or its training."""

    config: Config
    model: ModelSpec
    teacher: str | None = None
    top: TopK | None = None  # of a teacher. Of the reference, each document's sum is kept

    @property
    def name(self) -> str:
        return "the teacher" if self.teacher else "the reference"

    @property
    def results(self) -> int:
        """The log-probabilities that the head gives for each trained token."""
        return self.top.k if self.top else 1

    def check_fit(self, longest: int, largest_id: int = 0) -> None:
        """Refuse data that the teacher cannot read. `longest` counts a document's positions."""
        if not self.teacher:
            return
        shown = f"loss.teacher={self.teacher}"
        context = document_limit(replace(self.config, data=DataConfig()))
        if context and longest > context:
            raise InputError(
                f"{shown} has a context of {context:,} tokens, and the longest document has "
                f"{longest:,}. Use data.max_len={context} with a data.seq_len of at most that."
            )
        if self.model.vocab and largest_id >= self.model.vocab:
            raise InputError(
                f"The data has the token {largest_id}, and {shown} has a vocabulary of "
                f"{self.model.vocab}. Use a teacher that was trained with the data's tokenizer."
            )


def scorer_of(config: Config, model: ModelSpec, revision: str | None = None) -> Scorer | None:
    """Return None if the loss needs none. `revision` is a commit of a teacher on the hub."""
    kind = loss_of(config.loss).reference
    if kind == "teacher":
        return _teacher(config, model, revision)
    return _first_weights(config, model) if kind else None


def _on_devices_of(config: Config, source: ModelConfig, lora: LoraConfig) -> Config:
    return Config(
        model=source,
        mesh=config.mesh,
        schedule=ScheduleConfig(share_prefixes=config.schedule.share_prefixes),
        memory=MemoryConfig(budget_gib=config.memory.budget_gib),
        data=DataConfig(seq_len=config.data.seq_len, max_len=config.data.max_len),
        hardware=config.hardware,
        launcher=replace(config.launcher, setup=[], sbatch={}),  # these may hold secrets
        train=config.train,
        lora=lora,
    )


def _first_weights(config: Config, model: ModelSpec) -> Scorer:
    own = _on_devices_of(config, config.model, config.lora)
    if model.can_share:
        return Scorer(own, model)
    own = replace(own, model=replace(own.model, dropout=0.0))  # the pass applies none anyway
    own = replace(own, lora=replace(own.lora, dropout=0.0))
    return Scorer(own, describe(own))


def _teacher(config: Config, student: ModelSpec, revision: str | None) -> Scorer:
    name = str(config.loss.teacher)
    _refuse_run(name)
    source = ModelConfig("hf", pretrained=name, dropout=0.0, compile=False)
    with _named_as_teacher():
        if not local_folder(source):
            # The hub's cache keeps a file in a folder named after its commit.
            source = replace(source, revision=revision or config_file(source).parent.name)
        refuse_adapter(source)
        undivided = replace(_on_devices_of(config, source, LoraConfig()), mesh=Config().mesh)
        source = replace(source, backend=chosen_backend(undivided))
        model = describe(replace(undivided, model=source))
        theirs = load_tokenizer(undivided)
    ours = load_tokenizer(config)
    _check_tokenizer(name, ours, theirs)
    # Tables are often padded beyond the tokenizer, and not all alike.
    sizes = [student.vocab, model.vocab, ours.size if isinstance(ours, HuggingFace) else None]
    vocab = min(filter(None, sizes))
    top = TopK(min(config.loss.top_k, vocab), vocab)
    return Scorer(_on_devices_of(config, source, LoraConfig()), model, name, top)


def fetch_teacher(scorer: Scorer) -> None:
    with _named_as_teacher():
        fetch_weights(scorer.config.model)


@contextmanager
def _named_as_teacher() -> Iterator[None]:
    """A teacher is read as `model.pretrained` is, but errors must name the key that was given."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error).replace("model.pretrained", "loss.teacher")) from None


def _refuse_run(name: str) -> None:
    folder = Path(os.path.expanduser(name))
    if os.path.isdir(folder / "checkpoints") or os.path.isfile(folder / MANIFEST):
        raise InputError(
            f"loss.teacher={name} is a run or a checkpoint, and not a Hugging Face model. Write "
            "one with `stagewise export --merge`, and give that folder."
        )


def _check_tokenizer(name: str, ours: Tokenizer, theirs: Tokenizer) -> None:
    """Each of the run's ids must stand for the same token. The teacher may know further ones."""
    shown = f"loss.teacher={name}"
    if ours.digest == theirs.digest:
        return
    if not isinstance(theirs, HuggingFace):
        raise InputError(
            f"{shown} has no tokenizer, so nothing shows that it reads the tokens of {ours.name}. "
            "Put its tokenizer's files beside its config.json."
        )
    difference = "the run reads bytes"
    if isinstance(ours, HuggingFace):
        known = theirs.vocabulary
        others = [(id_, text) for text, id_ in ours.vocabulary.items() if known.get(text) != id_]
        if not others:
            return
        difference = "the run's token {} is {!r}, and the teacher's is not".format(*min(others))
    raise InputError(
        f"{shown} has another tokenizer than the run: {difference}. Use a teacher of the student's "
        f"family. A student with random weights can take data.tokenizer={name}."
    )
