"""Finds the frozen parameters that checkpoints leave out, and notices if they have changed."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trainer.backends.backend import backend_of
from trainer.checkpoint.compatibility import stored_lora
from trainer.checkpoint.manifest import Base, Checkpoint, Manifest
from trainer.checkpoint.tensors import read_shard
from trainer.config.schema import Config, ModelConfig
from trainer.errors import InputError
from trainer.hub.names import model_family
from trainer.models.native import lora_scale
from trainer.models.parameters import ParamSpec, Shard
from trainer.models.units import ModelSpec
from trainer.nn.state import WeightSource

ShardSums = dict[tuple[str, Shard], int]
_MODULUS = 1 << 64
_PARTS = 8


def own_base(config: Config) -> Base:
    return Base([], config.model.pretrained, config.model.revision, config.train.seed)


def inherited_base(manifest: Manifest, config: Config, model: ModelSpec) -> Base:
    """The checkpoint's base, with the checksums of the parameters that this model shares."""
    base = manifest.base
    assert base
    shared = {p.name for p in model.params.values() if manifest.shapes.get(p.name) == [*p.shape]}
    base = replace(base, sums={name: value for name, value in base.sums.items() if name in shared})
    if base.pretrained and config.model.pretrained:  # it may have moved; the sums will tell
        return replace(base, pretrained=config.model.pretrained, revision=config.model.revision)
    return base


def base_weights(
    base: Base,
    model: ModelSpec,
    read: Callable[[Path], Checkpoint],
    own: WeightSource | None = None,
) -> WeightSource:
    """Return the frozen weights of a base that `located_base` has found.

    `read` opens a checkpoint and verifies it. `own` is a custom model's initialisation.
    """
    chain = []
    for folder in base.checkpoints:
        try:
            chain.append(read(Path(folder)))
        except InputError as error:
            raise InputError(
                f"The frozen weights come from another checkpoint. {error} Put it back, or "
                "resume with checkpoint.init_from set to where it is now."
            ) from None
    last = own or backend_of(model).random_weights(base.seed)
    if base.pretrained:
        source = ModelConfig("hf", pretrained=base.pretrained, revision=base.revision)
        last = backend_of(model).pretrained(source)

    def weights(param: ParamSpec, shard: Shard) -> Tensor:
        holder = next((stored for stored in chain if stored.holds(param)), None)
        return read_shard(holder, param, shard) if holder else last(param, shard)

    return weights


def shard_sum(values: Tensor, shard: Shard) -> int:
    """A checksum of the fp32 bits that adds up over shards, so that any mesh finds the same."""
    values = torch.atleast_1d(values.detach())
    total = 0
    start = shard.start
    others = tuple(d for d in range(values.dim()) if d != shard.dim)
    for part in values.chunk(_PARTS, shard.dim):  # so that the copy in fp32 stays small
        bits = part.float().numpy().view(np.uint32)
        stop = start + part.shape[shard.dim]
        odd = np.arange(start, stop, dtype=np.uint64) * np.uint64(2) + np.uint64(1)
        total = total + int((bits.sum(others, dtype=np.uint64) * odd).sum())
        start = stop
    return total % _MODULUS


def whole_sums(model: ModelSpec, parts: Iterable[ShardSums]) -> dict[str, int]:
    """The checksum of every parameter that the ranks have read all of."""
    shards: dict[str, dict[Shard, int]] = defaultdict(dict)
    for part in parts:
        for (name, shard), value in part.items():
            shards[name][shard] = value
    return {
        name: sum(sums.values()) % _MODULUS
        for name, sums in shards.items()
        if sum(shard.stop - shard.start for shard in sums) == model.params[name].shard().stop
    }


def check_sums(base: Base, found: dict[str, int]) -> None:
    if changed := [name for name, value in found.items() if base.sums.get(name, value) != value]:
        origin = next(iter(base.checkpoints), base.pretrained or f"train.seed={base.seed}")
        raise InputError(
            f"The frozen weights from {origin} are not those that the checkpoint was trained "
            f"with: {changed[0]} has changed. Use the original base model."
        )


def merged_weights(stored: Checkpoint, model: ModelSpec, weights: WeightSource) -> WeightSource:
    """Merge a LoRA checkpoint's adapters, and any token tables it trained, into `weights`."""
    manifest = stored.manifest

    def adapter(name: str, shard: Shard | None = None) -> Tensor:
        param = ParamSpec(name, tuple(manifest.shapes[name]))
        return read_shard(stored, param, shard or param.shard())

    def merged(param: ParamSpec, shard: Shard) -> Tensor:
        if stored.holds(param):
            return read_shard(stored, param, shard)
        values = weights(param, shard)
        module = param.name.removesuffix(".weight")
        scale = lora_scale(stored_lora(manifest))
        adapted = f"{module}.lora_b" in manifest.pieces
        if not (adapted and manifest.shapes[param.name] == [*param.shape]):
            return values
        if len(param.shape) == 3:  # the shard is a run of experts, which have an adapter each
            a, b = (adapter(f"{module}.lora_{letter}", shard) for letter in "ab")
            return (b @ a).mul_(scale).add_(values)
        if f"{module}.lora_a" in manifest.pieces:
            a = adapter(f"{module}.lora_a")
        else:  # projections that the hub stores as one share their first matrix
            unit, _, projection = module.rpartition(".")
            a = adapter(f"{unit}.{model_family(model).hub_name(projection)}.lora_a")
        rows, columns = shard.index(param.shape)
        update = adapter(f"{module}.lora_b")[rows] @ a[:, columns]
        return values + update * scale

    return merged
