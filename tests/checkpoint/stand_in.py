"""A rank's state with known values and no engine, so that many meshes and faults cost little."""

from dataclasses import replace

import torch

from trainer.checkpoint.manifest import Position
from trainer.checkpoint.store import Checkpoints
from trainer.config.mesh import Mesh
from trainer.config.schema import CheckpointConfig, Config, DataConfig, ModelConfig, RunConfig
from trainer.errors import StagewiseError
from trainer.nn.state import Fragment
from trainer.nn.weights import random_weights
from trainer.training.describe import describe

VALUES = ("weight", "exp_avg", "exp_avg_sq")
DATA = {"data.path": "first"}
MODEL = ModelConfig(family="qwen2", layers=2, hidden=8, heads=2, kv_heads=1, mlp=6, vocab=11)


def config_for(folder, **checkpoint):
    return Config(
        model=MODEL,
        data=DataConfig(seq_len=8),
        run=RunConfig(dir=str(folder)),
        checkpoint=CheckpointConfig(**checkpoint),
    )


def changed(config, section, **keys):
    return replace(config, **{section: replace(getattr(config, section), **keys)})


def truth(param, value, step):
    """What a value is after a step."""
    seed = sum(param.name.encode()) * 1000 + VALUES.index(value) * 100 + step
    return torch.randn(param.shape, generator=torch.Generator().manual_seed(seed))


class StandIn:
    """Stages hold runs of parameters, and ZeRO cuts a stage's flat buffer among its replicas."""

    def __init__(self, model, mesh, zero, rank, source):
        place, params = mesh.place(rank), list(model.params.values())
        first, last = (len(params) * stage // mesh.pp for stage in (place.stage, place.stage + 1))
        shards = [(param, param.shard(mesh.tp, place.tp)) for param in params[first:last]]
        self.built = {param.name: source(param, shard) for param, shard in shards}
        shards = [(param, shard) for param, shard in shards if param.trainable]
        total = sum(self.built[param.name].numel() for param, _ in shards)
        part, parts = (place.dp, mesh.dp) if zero else (0, 1)
        low, high = total * part // parts, total * (part + 1) // parts
        self.updates, self.refreshed, self._fragments = 0, False, []
        for param, shard in shards:
            size = self.built[param.name].numel()
            start, stop = max(low, 0), min(high, size)
            low, high = low - size, high - size
            if start < stop:
                values = {value: torch.zeros(stop - start) for value in VALUES}
                primary = place.tp % param.copies(mesh.tp) == 0 and (zero or place.dp == 0)
                self._fragments.append(Fragment(param, shard, start, values, None, primary))

    def fragments(self):
        return self._fragments

    def refresh_weights(self):
        self.refreshed = True

    def pairs(self, step):
        for part in self._fragments:
            for value, live in part.values.items():
                flat = truth(part.param, value, step)[part.shard.index(part.param.shape)].flatten()
                yield live, flat[part.offset : part.offset + len(live)]


def job(world, config, saves=(), mesh=None, zero=True, data=DATA, model=None):
    """Starts, checks what was resumed, and saves. Returns (checkpoints, built weights) in brief."""
    model = model or describe(config)
    try:
        checkpoints = Checkpoints(config, model, world, data)
        source = checkpoints.weights(random_weights(model, config.train.seed))
        state = StandIn(model, mesh or Mesh(dp=world.size), zero, world.rank, source)
        checkpoints.load(state)
        if position := checkpoints.resumed:
            assert state.refreshed and state.updates == position.step - 1
            assert all(torch.equal(*pair) for pair in state.pairs(position.step))
        for step in saves:
            for live, value in state.pairs(step):
                live.copy_(value)
            state.updates = step - 1
            position_then = Position(step, 4 * step, 32 * step, {"n": step})
            checkpoints.save(state, position_then, {"at": step}, background=True)
        checkpoints.wait()
    except StagewiseError as error:
        return {"error": f"{type(error).__name__}: {error}"}
    return {
        "step": position.step if position else 0,
        "position": position,
        "plan": checkpoints.stored_plan,
        "built": {name: values.tolist() for name, values in state.built.items()},
    }
