"""Finds how a model's forward uses its layers and its other weights, without loading any."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from trainer.backends.transformers.skeleton import Refused
from trainer.backends.transformers.split import Call, Split
from trainer.models.blocks.library import LibraryModel
from trainer.nn.batch import Batch
from trainer.nn.unit import lone_context

_TOKENS = 3
_LONGEST_TUPLE = 4


class ProbeResult(NamedTuple):
    model: LibraryModel  # completed with what the probe found
    before: list[str]  # the stored tensors that are used before the first layer
    after: list[str]  # and those used after the last


class _Uses(TorchFunctionMode):
    """Notes the stand-ins that operations compute with."""

    def __init__(self, absent: dict[int, str]) -> None:
        super().__init__()
        self._absent = absent
        self.names = dict[str, None]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):
            used = (self._absent.get(id(leaf)) for leaf in tree_leaves((args, kwargs)))
            self.names |= dict.fromkeys(filter(None, used))
        return result

    def take(self) -> list[str]:
        names = self.names
        self.names = {}
        return list(names)


def one_document(tokens: Tensor, seed: int = 0) -> Batch:
    """A training batch of one row of tokens, which are also its labels."""
    return Batch(tokens, tokens, torch.arange(tokens.shape[1])[None], dropout_seed=(seed, 0))


def outline(model: LibraryModel) -> ProbeResult:
    """Try each form that a layer's result may have, until the forward accepts one."""
    context = lone_context(torch.float32, _TOKENS)
    failures = []
    split = Split(model, context)
    for stand_in in split.stand_ins:
        stand_in.requires_grad_(stand_in.is_floating_point())
    for returns in range(_LONGEST_TUPLE + 1):
        split.model = replace(model, returns=returns)
        try:
            with torch.enable_grad(), torch.random.fork_rng(devices=[]):
                return _follow(split)
        except Refused:
            raise
        except Exception as error:
            failures.append(error)
    raise failures[0]


def _follow(split: Split) -> ProbeResult:
    uses = _Uses(split.products.absent)
    given = list[Tensor]()
    before: list[str] = []

    def stub(index: int, hidden: Tensor, call: Call) -> Tensor:
        if index != len(given):
            raise Refused("It does not run each of its layers once and in order.")
        if index and (used := uses.take()):
            raise Refused(f"It uses {used[0]} between its layers.")
        if index and not torch.equal(hidden, given[-1]):
            raise ValueError("It changes the hidden state between its layers")
        before.extend(uses.take())
        for name, value in [*enumerate(call.args, 2), *call.kwargs.items()]:
            if any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves(value)):
                raise side_channel(name)
        given.append(torch.rand(hidden.shape))
        return given[-1].clone()

    tokens = torch.ones(1, _TOKENS, dtype=torch.long)
    modules = list(split.module.modules())
    with uses:
        logits = split.run(one_document(tokens), stub)
    if modules != list(split.module.modules()):
        raise Refused("It replaces some of its modules as it runs, depending on its input.")
    if len(given) != len(split.layers):
        raise Refused("It does not run each of its layers once and in order.")
    if given[0].shape[:2] != tokens.shape or len({hidden.shape for hidden in given}) > 1:
        raise Refused("Its hidden state is not one tensor of a fixed shape for each token.")
    if logits.shape[:-1] != tokens.shape:
        raise ValueError("It does not give one row of logits for each token")
    ends = split.module.get_input_embeddings(), split.module.get_output_embeddings()
    # A classifier keeps those of its language model, by which `lora.also_train` is read.
    tables = split.model.tables or tuple(split.products.absent[id(end.weight)] for end in ends)
    state = tuple(given[0].shape[2:])
    vocab = logits.shape[-1]
    return ProbeResult(
        replace(split.model, state=state, vocab=vocab, tables=tables), before, uses.take()
    )


def side_channel(argument: object) -> Refused:
    return Refused(
        f"It passes more than the hidden state to its layers, in their argument {argument}, and "
        "only the hidden state can cross from stage to stage."
    )
