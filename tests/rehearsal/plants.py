"""Faults that the rehearsal must catch. Each is a context in which the product has it."""

from unittest.mock import patch


def table_on_the_cpu():
    from trainer.backends.native.rope import Rotary

    build = Rotary.__init__

    def forgetful(self, *args):
        build(self, *args)
        self._sin = self._sin.cpu()

    return patch.object(Rotary, "__init__", forgetful)


def _after_each_forward(action):
    from trainer.nn.chunk import Chunk

    forward = Chunk.forward

    def meddling(*args):
        y, stash = forward(*args)
        action(y)
        return y, stash

    return patch.object(Chunk, "forward", meddling)


def reading_a_value():
    return _after_each_forward(lambda y: y.isfinite().all().item())


def blocking_copy():
    return _after_each_forward(lambda y: y.cpu())


def leaking_an_activation():
    return _after_each_forward([].append)


def connecting_by_one_sum():
    from trainer.parallel import connecting

    return patch.multiple(connecting, SUMS=(), EXCHANGES=())
