"""`verify` must see planted faults."""

from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import pytest

from tests import cases


def _faulty(world, fault, overrides):
    from trainer.engine import engine, store
    from trainer.engine import overrides as deepspeed

    train_batch, update = engine.Engine.train_batch, store.ParameterStore.step

    def without_a_microbatch(self, batches, lr):
        dropped = replace(batches[-1], labels=batches[-1].labels * 0 - 100)
        return train_batch(self, [*batches[:-1], dropped], lr)

    plants = {
        "dropped microbatch": (engine.Engine, "train_batch", without_a_microbatch),
        "no tied sum": (deepspeed.StagedModule, "get_tied_weights_and_groups", lambda self: []),
        "no tp sum": (store.ParameterStore, "_sum_copies", lambda self: None),
        "long update": (
            store.ParameterStore,
            "step",
            lambda s, lr, *a: update(s, lr * 1.1, *a),
        ),
    }
    with ExitStack() as stack:
        stack.enter_context(patch.object(*plants[fault]))
        return cases.checks(world, overrides)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("fault", "overrides", "quantity"),
    [
        ("dropped microbatch", "mesh.pp=2", "gradients"),
        ("no tied sum", "mesh.pp=2 model.tie_embeddings=true", "gradients"),
        ("no tp sum", "mesh.tp=2 mesh.pp=1", "gradients"),
        ("long update", "mesh.pp=2", "weights"),
    ],
)
def test_a_planted_fault_is_seen(pool, fault, overrides, quantity, precision):
    checks = pool(2).run(_faulty, fault, f"{overrides} train.precision={precision}")[0]
    assert [c.matches for c in checks if (c.step, c.quantity) == (1, quantity)] == [False]
