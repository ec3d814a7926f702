"""Reads `lora.targets` as peft reads `target_modules`."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from trainer.config.keys import show
from trainer.config.schema import LoraConfig
from trainer.errors import InputError
from trainer.models.family import Family

_JOINED = "gate_up_proj"
_ALL = ["all-linear"]
_EXPERT_NAMES = ("gate_proj", "up_proj", "down_proj")  # after `experts.`, these suit any model


@dataclass(frozen=True)
class Targets:
    """What a model offers to LoRA, by the paths that it has in `transformers`."""

    model_type: str
    maps: Sequence[str]  # linear modules
    stacks: Sequence[str]  # one projection of all the experts of a mixture
    # What peft calls an expert's gate, up and down projections, for the models where it does.
    expert_names: Sequence[str] = ()
    excluded: Collection[str] = ()  # those of the maps and stacks that Stagewise cannot adapt

    def adapted(self, lora: LoraConfig) -> dict[str, int]:
        """The `ranks` for these settings. As in peft, experts' adapters have no dropout."""
        ranks = self.ranks(None if lora.targets == _ALL else lora.targets, lora.rank)
        if lora.dropout and ranks.keys() & set(self.stacks):
            others = dict.fromkeys(short_name(path) for path in ranks if path in self.maps)
            instead = f", or leave the experts out with lora.targets={show(list(others))}"
            raise InputError(
                f"lora.dropout={lora.dropout:g} does not apply to the adapters of experts, which "
                f"{self.model_type} has here. Use lora.dropout=0{instead * bool(others)}."
            )
        return ranks

    def ranks(self, names: list[str] | None, rank: int) -> dict[str, int]:
        """The rank of each path that gets an adapter.

        A name is the end of a path. Where peft reads a name for the gate and one for the up
        projection, their joined stack has twice the rank, as it has there.
        """
        if names is None:
            paths = (*self.maps, *self.stacks)
            return {path: rank for path in paths if path not in self.excluded}
        ranks = dict.fromkeys(self._named(names), rank)
        for stack, parts in self._translated(names).items():
            if stack.endswith(_JOINED) and len(parts) == 1 and stack not in ranks:
                raise self._half_named(names, *parts)
            ranks.setdefault(stack, rank * len(parts))
        unknown = [name for name in names if not (self._named([name]) or self._translated([name]))]
        if unknown or not names:
            raise self._refusal(names, f"does not name projections of {self.model_type}")
        if refused := [path for path in ranks if path in self.excluded]:
            raise self._refusal(names, f"names {refused[0]}, which Stagewise cannot adapt")
        return ranks

    def _named(self, names: list[str]) -> list[str]:
        """A stack is meant by a name that no module has, and then so is its mixture's other one."""
        free = [name for name in names if not _ending(self.maps, [name])]
        mixtures = {path.rpartition(".")[0] for path in _ending(self.stacks, free)}
        stacks = (p for p in _ending(self.stacks, names) if p.rpartition(".")[0] in mixtures)
        return [*_ending(self.maps, names), *stacks]

    def _translated(self, names: list[str]) -> dict[str, set[str]]:
        """The stacks that peft finds under the names of one expert's maps, with those names."""
        parts = defaultdict(set)
        for name in names:
            parent, dot, last = name.rpartition(".")
            is_spelled_out = f".{parent}".endswith(".experts") and last in _EXPERT_NAMES
            known = _EXPERT_NAMES if is_spelled_out else self.expert_names
            stack_names = dict(zip(known, (_JOINED, _JOINED, "down_proj"), strict=False))
            if last in stack_names:
                for stack in _ending(self.stacks, [parent + dot + stack_names[last]]):
                    parts[stack].add(last)
        return parts

    def _half_named(self, names: list[str], given: str) -> InputError:
        gate, up, _ = _EXPERT_NAMES if given in _EXPERT_NAMES else self.expert_names
        missing = up if given == gate else gate
        others = sorted({short_name(path) for path in _ending(self.maps, [given])})
        instead = f", or leave the experts out with {show(others)} in place of {given}"
        return InputError(
            f"lora.targets={show(names)} names {given} without {missing}, and the experts of "
            f"{self.model_type} hold the two as one matrix. Add {missing}{instead * bool(others)}."
        )

    def _refusal(self, names: list[str], reason: str) -> InputError:
        unclear = {path.rpartition(".")[2] for path in self.excluded}
        known = (
            short_name(path) if last in unclear or path in self.stacks else last
            for path in self.ranks(None, 1)
            for last in [path.rpartition(".")[2]]
        )
        return InputError(
            f"lora.targets={show(names)} {reason}. Choose among "
            f"lora.targets={show(list(dict.fromkeys(known)))}. For the token tables, use "
            "lora.also_train."
        )


def hub_path(family: Family, path: str, stacked: bool) -> str:
    """The path in `transformers` of a native projection, which may be that of `stacked` experts."""
    _, layer, half, projection = path.split(".")
    owner = "mlp.experts" if stacked else family.hub_name(half)
    layers = family.body_prefix + family.hub_name("layers")
    return f"{layers}.{layer}.{owner}.{family.hub_name(projection)}"


def short_name(path: str) -> str:
    """A projection's name with its owner's, which tells the experts' from a dense layer's."""
    return ".".join(path.split(".")[-2:])


def _ending(paths: Iterable[str], names: Iterable[str]) -> list[str]:
    ends = tuple(f".{name}" for name in names)
    return [path for path in paths if f".{path}".endswith(ends)]
