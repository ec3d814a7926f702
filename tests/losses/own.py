"""Losses as a user would write them."""

import torch
import torch.nn.functional as F


def weighted(logprobs, columns, power=1.0):
    """It reads both kinds of columns, couples the documents, and writes to what it is given."""
    means = torch.stack([own.mean() for own in logprobs])
    columns["trust"] *= 2
    loss = (columns["trust"] * (means - means.logsumexp(0)).square()).sum() - power * means[0]
    for own, sampled in zip(logprobs, columns.get("logprobs", ()), strict=False):
        loss = loss + (own - sampled).square().mean()
    return loss, {"documents": len(logprobs)} | ({"second": means[1]} if len(means) > 1 else {})


def simpo(logprobs, columns, beta, margin):
    chosen, rejected = (own.mean() for own in logprobs)
    return -F.logsigmoid(beta * (chosen - rejected) - margin), {"accuracy": chosen > rejected}


def mean_loss(logprobs, columns):
    return -torch.cat(logprobs).mean()


def returning(logprobs, columns, what):
    value = logprobs[0].sum()
    return {"vector": logprobs[0], "nothing": None, "taken": (value, {"lr": value})}[what]


def missing_column(logprobs, columns):
    return columns["absent"]
