"""Says which weights a run's reference or teacher has, and finds them again on resuming."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from trainer import __version__
from trainer.checkpoint.folder import candidates
from trainer.checkpoint.kept_base import located_base
from trainer.checkpoint.manifest import Checkpoint, Manifest, open_checkpoint
from trainer.config.schema import Config
from trainer.data.store import cache
from trainer.data.store.entries import digest_of
from trainer.errors import InputError
from trainer.hub.adapter import PublishedAdapter
from trainer.hub.files import weight_files
from trainer.losses.registry import loss_of
from trainer.models.blocks.residual import is_adapter
from trainer.models.native import lora_scale
from trainer.models.units import ModelSpec
from trainer.runs.files import parse
from trainer.training.reference.scorer import Scorer, fetch_teacher, scorer_of

Doing = Callable[[str], None]  # tells the watchdog


@dataclass(frozen=True)
class Identity:
    """A checkpoint stores it under these names, so that a resume never takes other weights."""

    digest: str  # of the weights' files, or of the seed that they are drawn from
    seed: int = 0
    checkpoint: str | None = None  # where the first weights were, if the run started from one
    teacher: str | None = None
    revision: str | None = None  # of a teacher on the hub


def identify(
    config: Config, model: ModelSpec, start: Checkpoint | None, is_trained: bool, doing: Doing
) -> tuple[Scorer, Identity]:
    """`start` is the checkpoint that the job loads. If the run itself `is_trained` up to there,
    it says what the reference is. Otherwise it is the reference."""
    stored = start.manifest.position.reference if start and is_trained else None
    earlier = parse(Identity, stored) if stored else None
    if earlier and earlier.teacher != config.loss.teacher:
        earlier = None
    if earlier:
        config = replace(config, train=replace(config.train, seed=earlier.seed))
    elif start and is_trained and loss_of(config.loss).reference == "first_weights":
        raise InputError(
            f"loss={config.loss.kind} compares with the run's first weights, but {start.folder} "
            "was trained without a reference, and does not say what they were. Keep its loss, or "
            f"start a run in another run.dir with checkpoint.init_from={start.folder}."
        )
    scorer = scorer_of(config, model, earlier.revision if earlier else None)
    assert scorer
    if earlier:
        return scorer, earlier
    if scorer.teacher:
        digest = _digest(scorer, None, doing)
        return scorer, Identity(
            digest, teacher=scorer.teacher, revision=scorer.config.model.revision
        )
    digest = _digest(scorer, start.manifest if start else None, doing)
    return scorer, Identity(digest, config.train.seed, str(start.folder) if start else None)


def store_key(scorer: Scorer, identity: Identity) -> str:
    """Fresh adapters add nothing, so runs that differ only in those have the same key."""
    model = scorer.model
    architecture = model.library.settings if model.library else repr(model.architecture)
    rounded = sorted(name for name, param in model.params.items() if param.quantized)
    keeps_adapters = bool(identity.checkpoint and scorer.config.lora.rank)  # or they are merged
    arithmetic = scorer.config.train.precision, rounded, keeps_adapters
    return digest_of(__version__, identity.digest, architecture, arithmetic, scorer.top)


def find_again(
    config: Config, scorer: Scorer, identity: Identity, trained: Checkpoint, doing: Doing
) -> Path | None:
    """Check that the weights are unchanged. Return their checkpoint, if they have one."""
    if not identity.checkpoint:
        if _digest(scorer, None, doing) == identity.digest:
            return None
    else:
        for place in _places(config, identity.checkpoint, trained):
            with suppress(InputError):
                if _digest(scorer, open_checkpoint(place).manifest, doing) == identity.digest:
                    return place
    lack = f"The cache lacks results of {scorer.name} that this job needs"
    if scorer.teacher:
        raise InputError(
            f"{lack}, and loss.teacher={scorer.teacher} no longer has the weights that "
            f"{trained.folder} was trained with. Put them back. To change the teacher, give "
            "loss.teacher another folder."
        )
    cause = f"model.pretrained={config.model.pretrained} no longer has them. Put them back"
    if adapter := config.model.adapter:
        cause = f"the adapter {adapter} or its base no longer has them. Put them back"
    if identity.checkpoint:
        cause = (
            f"{identity.checkpoint} no longer has them. Put it back, or resume with "
            "checkpoint.init_from set to where it is now"
        )
    raise InputError(
        f"{lack}. They come from the run's first weights, and {cause}. Otherwise start a run in "
        f"another run.dir with checkpoint.init_from={trained.folder}, which is then the reference."
    )


def _places(config: Config, recorded: str, trained: Checkpoint) -> Iterator[Path]:
    """Where it was, the copies that a LoRA run keeps, and where the config says that it is."""
    yield Path(recorded)
    if trained.manifest.base:
        yield from map(Path, located_base(trained).checkpoints)
    if path := config.checkpoint.init_from:
        with suppress(InputError):
            yield from candidates(path, path)


def _digest(scorer: Scorer, start: Manifest | None, doing: Doing) -> str:
    """It names no path and no version, so it outlasts a move and an upgrade."""
    source = scorer.config.model
    facts: list[object] = []
    left = [param for param in scorer.model.params.values() if not is_adapter(param.name)]
    if start:
        sums = start.base.sums if start.base else {}
        facts += [start.files, sums]
        held = start.pieces.keys() | sums.keys()
        left = [p for p in left if p.name not in held or start.shapes[p.name] != [*p.shape]]
    if source.adapter and not start:
        facts += cache.checksums([PublishedAdapter(source.adapter).weights_file])
        facts.append(lora_scale(scorer.config.lora))
    if left and source.pretrained:
        if scorer.teacher:
            fetch_teacher(scorer)
        for file in weight_files(source):
            doing(f"taking the checksum of {file}")
            facts += cache.checksums([file])
    elif left:
        facts += [scorer.config.train.seed, scorer.model.from_config]
    return digest_of(*facts)
