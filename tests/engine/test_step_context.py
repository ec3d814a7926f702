"""Any unit may add a term to the loss and record a metric."""

from unittest.mock import patch

import pytest

from tests import cases

STRENGTH = 3.0


def _with_a_penalty(world, overrides):
    """How much each MLP's norm's gradient changes when that unit adds a penalty on it."""
    from trainer.backends.native.mlp import Mlp
    from trainer.engine.timings import timeline
    from trainer.schedule.records import StepRecord
    from trainer.tracking.metrics import Metrics

    forward = Mlp.forward

    def penalized(self, x, batch):
        self.context.step.add_loss(STRENGTH * self.own["norm.weight"].sum())
        self.context.step.record("first_sequence", x.new_tensor(batch.first))
        return forward(self, x, batch)

    def gradients(session):
        result = session.step(1, 0.0)
        return result, {p.param.name: p.gradient for p in session.engine.store.fragments()}

    plain, before = gradients(cases.session(world, overrides))
    with patch.object(Mlp, "forward", penalized):
        result, after = gradients(cases.session(world, overrides))
    assert result.loss == plain.loss
    for name, gradient in after.items():
        wanted = STRENGTH * 3 / result.divisor * name.endswith("mlp.norm.weight")
        assert (gradient - before[name] - wanted).abs().max() < 1e-6, name
    timings = world.all_gather(result.timings)
    record = StepRecord(
        1, 0.0, 0.0, 0.0, 0, False, tuple(t.totals for t in timings), timeline(timings)
    )
    return Metrics(*cases.planned(world, overrides)).row(record)


@pytest.mark.parametrize("options", ["schedule=1f1b", "schedule=zb_v memory=recompute"])
def test_a_term_counts_once_for_each_microbatch_on_any_stage(pool, options):
    row = pool(2).run(_with_a_penalty, f"mesh.pp=2 optim.clip=0 {options}")[0]
    assert row["stage/0/first_sequence"] == row["stage/1/first_sequence"] == (0 + 2 + 4) / 3
