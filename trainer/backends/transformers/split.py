"""Runs one part of the library's model at a time, through the model's own forward.

The model's layers are replaced by stubs. A forward then gives the first hidden state and each
layer's other arguments, such as masks and rotary tables. With stubs that return the last hidden
state, it gives the logits. So whatever the model does outside its layers is kept.
"""

import inspect
import json
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.backends.transformers.experts import SparseLayer, call_experts
from trainer.backends.transformers.mixing import attention
from trainer.backends.transformers.mixing.mixers import mixers_in, replaced
from trainer.backends.transformers.mixing.running import RUNNING, Running
from trainer.backends.transformers.mixtures import mixtures_in
from trainer.backends.transformers.quantized import stashing_packed, with_values
from trainer.backends.transformers.skeleton import layers_of, skeleton, stored_tensors, token_logits
from trainer.backends.transformers.state import follows_length, unpadded_positions
from trainer.models.blocks.library import LibraryModel
from trainer.nn.batch import Batch
from trainer.nn.embedding import look_up
from trainer.nn.linear import Linear, Projections
from trainer.nn.quantized import packed
from trainer.nn.unit import RankContext


class Call(NamedTuple):
    """A layer's arguments, apart from the hidden state."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


Stub = Callable[[int, Tensor, Call], Tensor]


class _Enough(Exception):
    """Ends a forward whose remainder is not needed."""


class Products(TorchFunctionMode):
    """Defers the weight gradients of linear maps and tables, and skips those of other ranks.

    It also takes over the experts and their routers' top-k, and dequantizes 4-bit weights.
    """

    def __init__(self, context: RankContext) -> None:
        super().__init__()
        self._context = context
        self.absent: dict[int, str] = {}  # by the id of a stand-in, its global name
        self.own: set[int] = set()
        self.sparse: SparseLayer | None = None  # the running layer, if it has experts
        self.quantized = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.sparse and func is call_experts:
            return self.sparse.experts(*args)
        if self.sparse and self.sparse.routing and func in (torch.topk, Tensor.topk):
            return self.sparse.top_k(*args, **kwargs)
        if func is F.embedding and len(args) > 1:
            rows, table = args[:2]
            if id(table) in self.absent:
                return table[0].expand(*rows.shape, -1).clone()
            if id(table) in self.own and not kwargs.get("max_norm"):
                found = look_up(
                    table, self._context.step, rows.flatten(), kwargs.get("padding_idx")
                )
                return found.view(*rows.shape, -1)
        if func is F.linear and len(args) > 1 and args[1].dim() == 2:
            x, weight, bias = (*args, kwargs.get("bias"))[:3]
            if id(weight) in self.absent:
                return x[..., :1] * weight[:, 0] + (0 if bias is None else bias)
            if id(weight) in self.own and (bias is None or id(bias) in self.own):
                projections = Projections(self._context, [Linear(weight, bias)])
                return projections(x.reshape(-1, x.shape[-1]))[0].view(*x.shape[:-1], len(weight))
        return with_values(func, args, kwargs) if self.quantized else func(*args, **kwargs)


class Split:
    """One rank's copy of the model. A weight is a stand-in of zeros until a unit brings it."""

    def __init__(self, model: LibraryModel, context: RankContext) -> None:
        self.model = model
        self._device = context.device
        self._step = context.step
        self.module = skeleton(json.loads(model.settings), model.attention, context.dtype)
        self.layers = layers_of(self.module)
        self.products = Products(context)
        self.mixtures = mixtures_in(self.module, self.layers, model.router_output)
        self.mixers = mixers_in(self.layers)
        self.latest: Running | None = None  # the layer that has run last
        self._hides_padding = follows_length(self.module) and not model.packs
        self._slots: dict[str, list[tuple[dict[str, Any], str]]] = defaultdict(list)
        self.stand_ins = []  # kept, so that their ids stay theirs
        modules = dict(self.module.named_modules(remove_duplicate=False))
        for path, name, tensor in list(stored_tensors(self.module)):
            owner, _, leaf = path.rpartition(".")
            module = modules[owner]
            slots = module._parameters if leaf in module._parameters else module._buffers
            zero = torch.zeros((), dtype=tensor.dtype, device=self._device)
            slots[leaf] = zero.expand(tensor.shape)
            self._slots[name].append((slots, leaf))
            self.stand_ins.append(slots[leaf])
            self.products.absent[id(slots[leaf])] = name
        inside = set(self.layers.modules())
        self._move_buffers([module for module in self.module.modules() if module not in inside])
        self._forwards = [layer.forward for layer in self.layers]
        for index, layer in enumerate(self.layers):
            first = next(iter(inspect.signature(layer.forward).parameters))
            vars(layer)["forward"] = partial(self._called, index, first)
        self._stub: Stub
        self._recorded: tuple[Batch | None, list[list[Call]]] = None, []

    def _move_buffers(self, modules: list[nn.Module]) -> None:
        for module in modules:
            for name, buffer in module._buffers.items():
                module._buffers[name] = buffer if buffer is None else buffer.to(self._device)

    def adopt(self, tensors: dict[str, Tensor], layer: int | None) -> None:
        """Take over a unit's parameters and stored buffers, by their global names."""
        if layer is not None:
            self._move_buffers(list(self.layers[layer].modules()))
        for name, tensor in tensors.items():
            self.products.own.add(id(tensor))
            self.products.quantized |= bool(packed(tensor))
            for slots, leaf in self._slots[name]:
                slots[leaf] = tensor

    def _called(self, index: int, first: str, /, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.pop(first)
        result = self._stub(index, hidden, Call(args[1:], kwargs))
        return (result, *[None] * (self.model.returns - 1)) if self.model.returns else result

    def run(self, batch: Batch, stub: Stub) -> Tensor:
        """The logits of the model's own forward, in which `stub` stands in for every layer."""
        self.set_mode(batch)
        needs_positions = self.model.packs or self._hides_padding
        positions = {"position_ids": batch.positions} if needs_positions else {}
        self._stub = stub
        token = attention.CURRENT.set(batch)
        try:
            with self.products:
                return token_logits(
                    self.module, input_ids=batch.tokens, use_cache=False, **positions
                )
        finally:
            del self._stub
            attention.CURRENT.reset(token)

    def set_mode(self, batch: Batch) -> None:
        if self.module.training != (training := batch.dropout_seed is not None):
            self.module.train(training)

    def embed(self, batch: Batch) -> Tensor:
        found = []

        def first(index: int, hidden: Tensor, call: Call) -> Tensor:
            found.append(hidden)
            raise _Enough

        with suppress(_Enough):
            self.run(batch, first)
        return found.pop()

    def calls(self, batch: Batch, parts: list[Batch]) -> list[list[Call]]:
        """For each part of the microbatch, every layer's arguments. The latest ones are kept."""
        if self._recorded[0] is not batch:
            self._recorded = None, []
            if self._hides_padding:
                lengths = [part.tokens.numel() for part in parts]
                own = unpadded_positions(batch).flatten().split(lengths)
                parts = [replace(p, positions=o[None]) for p, o in zip(parts, own, strict=True)]
            self._recorded = batch, [self._record(part) for part in parts]
        return self._recorded[1]

    @torch.no_grad()
    def _record(self, batch: Batch) -> list[Call]:
        calls = []

        def note(index: int, hidden: Tensor, call: Call) -> Tensor:
            calls.append(call)
            if index == len(self.layers) - 1:
                raise _Enough
            return hidden

        with suppress(_Enough):
            self.run(batch, note)
        return calls

    def layer(
        self, index: int, hidden: Tensor, batch: Batch, call: Call, sparse: SparseLayer | None
    ) -> Tensor:
        self.products.sparse = sparse
        self.latest = Running(self._step, batch, ((index, n) for n in count()), [], [])
        token = RUNNING.set(self.latest)
        quantized = stashing_packed() if self.products.quantized else nullcontext()
        try:
            with quantized, replaced(self.mixers, self.latest), self.products:
                result = self._forwards[index](hidden, *call.args, **call.kwargs)
        finally:
            RUNNING.reset(token)
        return result if isinstance(result, Tensor) else result[0]
