"""A PipelineModule with our cuts, and several chunks per stage."""

from bisect import bisect
from collections import Counter
from typing import Any

from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from torch import nn

from trainer.nn.chunk import Chunk
from trainer.nn.unit import Workshop
from trainer.planning.plan import Layout


class TiedWeight(nn.Module):
    """TiedLayerSpec shares a whole module, so a tied parameter gets one to itself."""

    def __init__(self, shop: Workshop, name: str) -> None:
        super().__init__()
        self.weight = shop.parameter(name)


class StagedModule(PipelineModule):
    """It is run through `chunks`, never through its own `forward`."""

    def __init__(self, layout: Layout, shop: Workshop) -> None:
        units, mesh = shop.model.units, layout.mesh
        uses = Counter(param.name for unit in units for param in unit.params if param.trainable)
        specs: list[LayerSpec] = []
        starts = [0]
        for index, unit in enumerate(units):
            for name in (param.name for param in unit.params if uses[param.name] > 1):
                specs.append(TiedLayerSpec(name.replace(".", "/"), TiedWeight, shop, name))
            specs.append(LayerSpec(shop.factory(index), shop, index))
            starts.append(len(specs))
        self.schedule = layout.schedule
        self.parts = [starts[bound] for bound in layout.bounds]
        topology = PipeModelDataParallelTopology(mesh.pp, mesh.tp, mesh.dp)
        super().__init__(specs, topology=topology)
        self.chunks: dict[int, Chunk] = {}
        for number in self.schedule.chunks_of(self.stage_id):
            own = layout.units(number)
            built = {index: self.get_submodule(str(starts[index + 1] - 1)) for index in own}
            self.chunks[number] = Chunk(shop, built, own)

    def _partition_layers(self, method: Any = None) -> None:
        """The plan has made the cuts."""

    def _build(self) -> None:
        for number in self.schedule.chunks_of(self.stage_id):
            self._set_bounds(self.parts[number], self.parts[number + 1])
            super()._build()

    def _synchronize_tied_weights(self) -> None:
        """Copies are built alike, so there is nothing to send."""

    def stage_owner(self, layer_idx: int) -> int:
        return self.schedule.placement[bisect(self.parts, layer_idx) - 1]
