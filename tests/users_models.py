"""Models as users would write them."""

import copy

import torch
import torch.nn.functional as F
from torch import nn


class Embed(nn.Module):
    def __init__(self, vocab, width):
        super().__init__()
        self.table = nn.Embedding(vocab, width)
        self.register_buffer("ramp", torch.linspace(0, 1, width))

    def forward(self, tokens, batch):
        return self.table(tokens) + self.ramp


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(width, 2 * width),
            nn.ReLU(inplace=True),
            nn.Dropout(0.2),
            nn.Linear(2 * width, width),
        )
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.shift = nn.Parameter(torch.randn(width))
        self.frozen = nn.Parameter(torch.randn(width), requires_grad=False)
        self.unused = nn.Parameter(torch.randn(3))

    def forward(self, x, batch):
        x *= 0.9
        return x + self.gain * F.dropout(self.net(x), 0.1, self.training) + self.shift * self.frozen


class Head(nn.Module):
    def __init__(self, vocab, width):
        super().__init__()
        self.out = nn.Linear(width, vocab)

    def forward(self, x, batch):
        logits = self.out(x).flatten(0, 1).float()
        return F.cross_entropy(logits, batch.labels.flatten(), reduction="sum")


def awkward(vocab=256, width=16, copied=False):
    first, last, block = Embed(vocab, width), Head(vocab, width), Block(width)
    last.out.weight = first.table.weight
    nn.init.normal_(first.table.weight, std=0.05)
    others = [copy.deepcopy(block) if copied else Block(width) for _ in range(2)]
    return [first, block, *others, block, last]


def wide(copied=False):
    first = nn.Linear(1024, 1024)
    return [first, *(copy.deepcopy(first) if copied else nn.Linear(1024, 1024) for _ in range(3))]


def empty():
    return []


def headless():
    return [Embed(256, 8), Block(8)]


class Peeking(Block):
    def forward(self, x, batch):
        return x if x.sum() > 0 else -x


def peeking():
    return [Embed(256, 8), Peeking(8), Head(256, 8)]


class Offset(nn.Module):
    def __init__(self, values, at):
        super().__init__()
        self.centre = nn.Parameter(torch.full((values,), at))

    def forward(self, tokens, batch):
        return (
            self.centre
            - (tokens[..., None] == torch.arange(len(self.centre), device=tokens.device)).float()
        )


class Square(nn.Module):
    def forward(self, x, batch):
        return x.square().sum() / 2


def quadratic(values, at):
    """A token's gradient is `at` less its one-hot vector."""
    return [Offset(values, at), Square()]


class Positioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(256, 8), nn.Embedding(1024, 8)
        self.register_buffer("turn", torch.polar(torch.ones(8), torch.arange(8.0)))

    def forward(self, tokens, batch):
        return self.words(tokens) + self.places(batch.positions) * self.turn.imag


class Stack(nn.Sequential):
    reduction = "sum"

    def forward(self, x, batch):
        with torch.autocast("cpu", enabled=self.autocast):
            logits = super().forward(x).flatten(0, 1).float()
        return F.cross_entropy(logits, batch.labels.flatten(), reduction=self.reduction)


class Checkpointed(Block):
    def forward(self, x, batch):
        return torch.utils.checkpoint.checkpoint(self.net, x, use_reentrant=False)


class Scored(Head):
    def forward(self, x, batch):
        logits, labels = self.out(x).float(), batch.labels
        return self.reduce(F.cross_entropy(logits.mT, labels, reduction="none"), labels >= 0)


def scored(reduce):
    last = Scored(256, 8)
    last.reduce = reduce
    return [Embed(256, 8), last]


class Wrapped(nn.Module):
    """Applies a layer to the tokens' vectors, and then `after` to itself and the result."""

    def __init__(self, layer, after=None):
        super().__init__()
        self.layer, self.after = layer, after
        self.register_buffer("level", torch.zeros(8))

    def forward(self, x, batch):
        y = self.layer(x.mT).mT
        if self.after:
            self.after(self, y)
        return y


def wrapped(layer=nn.Identity, after=None):
    return [Embed(256, 8), Wrapped(layer(), after), Head(256, 8)]


def partly_frozen():
    frozen = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.5)).requires_grad_(False).eval()
    return [Embed(256, 8), Wrapped(frozen), Block(8), Head(256, 8)]


def positioned(reduction="sum", autocast=False):
    first, last = Positioned(), Stack(nn.LayerNorm(8), nn.Linear(8, 256))
    last[1].weight, last.reduction, last.autocast = first.words.weight, reduction, autocast
    return [first, last]


class Backbone(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, batch):
        return self.model(tokens).last_hidden_state


class DecoderLayer(nn.Module):
    def __init__(self, layer, rotary):
        super().__init__()
        self.layer = layer
        self.rotary = rotary

    def forward(self, x, batch):
        return self.layer(x, position_embeddings=self.rotary(x, batch.positions))


class Table(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, tokens, batch):
        return self.table(tokens)


def pretrained(folder, frozen):
    """A published model's layers as units, or all of them as one frozen unit."""
    from transformers import AutoModelForCausalLM

    whole = AutoModelForCausalLM.from_pretrained(folder)
    body = whole.model
    head = Head(1, 1)
    head.out = whole.lm_head
    if frozen:
        return [Backbone(body.requires_grad_(False)), Block(whole.config.hidden_size), head]
    head.out = nn.Sequential(body.norm, whole.lm_head)
    layers = [DecoderLayer(layer, body.rotary_emb) for layer in body.layers]
    return [Table(body.embed_tokens), *layers, head]
