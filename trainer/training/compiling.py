"""Decides for all ranks whether the fused kernels are used, having built and checked them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trainer import console
from trainer.backends.build import rank_context
from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.data.sequences import Sequences
from trainer.errors import InputError
from trainer.models.blocks.library import LibraryBlock
from trainer.models.native import lora_scale
from trainer.models.parameters import ParamSpec
from trainer.models.units import ModelSpec
from trainer.nn.batch import microbatches, seed_of
from trainer.nn.chunk import Chunk
from trainer.nn.gradients import accumulator, lay_end_to_end
from trainer.nn.unit import DTYPES, unit_class
from trainer.parallel.stopwatch import Stopwatch
from trainer.parallel.tensor import TensorParallel
from trainer.parallel.world import World

# Of a result's norm. A fused kernel rounds once where the eager code rounds several times.
_TOLERANCES = {"fp32": 1e-4, "bf16": 0.05}
_LONGEST_DOCUMENT = 4096
_COMPILED_BY_DEFAULT = "cuda"


def settle(config: Config, model: ModelSpec, where: World | torch.device) -> Config:
    """Return the config with `model.compile` true or false. Every rank must call this.

    `plan` has no ranks, and gives its device.
    """
    world, device = (where, where.device) if isinstance(where, World) else (None, where)
    asked = config.model.compile
    failure = None
    wanted = model.backend.supports_compile and (
        device.type == _COMPILED_BY_DEFAULT if asked is None else asked
    )
    if wanted:
        if world:
            world.doing("compiling its kernels")
        own = _failure(config, model, device)
        failures = world.all_gather(own) if world else [own]
        failure = next((f"On rank {n}, {text}" for n, text in enumerate(failures) if text), None)
    if failure and asked:
        raise InputError(
            f"model.compile=true cannot be followed. {failure}. The compiler needs g++ for a CPU, "
            "and Triton, gcc and Python's headers for a GPU. Use model.compile=false."
        )
    if failure and not (world and world.rank):
        console.say(f"The kernels are not fused, so steps take a little longer. {failure}.")
    return replace(config, model=replace(config.model, compile=wanted and not failure))


def _failure(config: Config, model: ModelSpec, device: torch.device) -> str | None:
    for name, results in _probes(config, model, device):
        eager = results(False)
        try:
            fused = results(True)
        except Exception as error:  # the compiler has many ways to fail
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            return f"the compiler fails with {type(error).__name__}: {cause}"
        for ours, theirs in zip(map(Tensor.float, fused), map(Tensor.float, eager), strict=True):
            if not (ours - theirs).norm() <= _TOLERANCES[config.train.precision] * theirs.norm():
                return f"the compiled {name} differs from the eager one"
    return None


def _probes(
    config: Config, model: ModelSpec, device: torch.device
) -> Iterator[tuple[str, Callable[[bool], list[Tensor]]]]:
    """What is to be compared, each with a function that computes it compiled or eagerly."""
    for unit in {unit.cost_key: n for n, unit in enumerate(model.units) if n}.values():
        block = model.units[unit].block
        if not isinstance(block, LibraryBlock):
            yield block.kind, partial(_results, config, model, unit, device)
            continue
        # On random weights a layer of any architecture may be chaotic, so its kernels run alone.
        from trainer.backends.transformers.fusion.kernels import probe

        tokens = min(config.data.seq_len, _LONGEST_DOCUMENT)
        dtype = DTYPES[config.train.precision]
        for fusion in {each._replace(path=""): each for each in block.fusions}.values():
            yield fusion.path, partial(probe, fusion, tokens, dtype, device)


def _results(
    config: Config, model: ModelSpec, unit: int, device: torch.device, compiled: bool
) -> list[Tensor]:
    """What one unit adds to a random sequence and to its gradient, and its norms' gradients.

    Its weights are laid out as the store does, so that training runs the very same kernels.
    """
    mesh = Mesh.of(config.mesh)
    spec = model.units[unit]
    tp = TensorParallel(Stopwatch(device), mesh.tp, 0, mesh.sequence_parallel)
    context = rank_context(config, model, [unit], tp, device, 0, mesh, None, compiled)

    def random(name: str, *shape: int) -> Tensor:
        generator = torch.Generator(device).manual_seed(seed_of(0, name))
        return torch.randn(shape, generator=generator, device=device, dtype=context.dtype)

    context.source = lambda param, shard: random(param.name, *shard.shape(param.shape)).mul_(
        _spread(param, config)
    )
    module = unit_class(spec)(spec, context)
    lay_end_to_end(trained := [param for param in module.parameters() if param.requires_grad])
    positions = np.arange(config.data.seq_len)[None] % _LONGEST_DOCUMENT
    tokens = positions % (model.vocab or 1)
    (whole,) = microbatches(Sequences(tokens, tokens, positions), 1, device)
    batch = whole.part(mesh.cp, 0)
    modes = ["none"] * len(model.units)
    x = tp.own_tokens(random("input", batch.tokens.numel(), model.hidden))
    chunk = Chunk(model, modes, {unit: module}, range(unit, unit + 1), context.step)  # type: ignore[arg-type]
    y, stash = chunk.forward(x, batch)
    grad = None if spec.kind == "head" else random("gradient", *x.shape)
    grad_x = chunk.backward(stash, grad, batch)
    assert grad_x is not None
    norms = [param for param in trained if param.dim() == 1]
    results = [y, grad_x] if grad is None else [y - x, grad_x - grad]
    return [*results, *map(accumulator, norms)]


def _spread(param: ParamSpec, config: Config) -> float:
    """Of a parameter's random values, such that rounding is not amplified."""
    if len(param.shape) == 1:
        return 1.0
    if param.name.endswith(".gate.weight"):  # a router of zeros always makes the same choices
        return 0.0
    is_scaled = param.name.endswith(".lora_b")  # a large lora.alpha would make attention sharp
    return param.shape[-1] ** -0.5 / (max(1.0, lora_scale(config.lora)) if is_scaled else 1.0)
