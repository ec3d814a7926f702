"""A new optimizer is one class, which the engine and the planner know only by its description."""

from unittest.mock import patch

import pytest

from tests import cases
from tests.planning.plans import planned
from trainer.optimizers import Optimizer


class HeavyBall(Optimizer):
    """SGD with a momentum of 0.9, in no fused kernel."""

    name = "heavy ball"
    moments = ("velocity",)
    accesses = 5

    def step(self, groups, update):
        for master, gradients, moments, _ in groups:
            if update.divisor is not None:
                gradients /= update.divisor
            master -= update.lr * moments["velocity"].mul_(0.9).add_(gradients)


def heavy_ball_as_sgd():
    return patch("trainer.optimizers.sgd.OPTIMIZER", HeavyBall)


def _against_the_fused_kernel(world, memory):
    def trained(overrides):
        session = cases.session(world, f"mesh.pp=1 mesh.dp=2 optim=sgd {overrides}")
        for step in (1, 2, 3):
            session.step(step, 0.1)
        return session.engine.store.fragments()

    with heavy_ball_as_sgd():
        plain = trained(memory)
    for ours, fused in zip(plain, trained("optim.betas=[0.9]"), strict=True):
        for name, theirs in ("weight", "weight"), ("velocity", "momentum_buffer"):
            expected = fused.values[theirs]
            assert (ours.values[name] - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("memory", ["memory.zero=1", "memory.offload=optimizer"])
def test_an_optimizer_with_no_fused_kernel_gets_the_divisor_and_keeps_its_state(pool, memory):
    pool(2).run(_against_the_fused_kernel, memory)


def test_the_plan_counts_the_state_that_an_optimizer_describes():
    overrides = "mesh.pp=1 optim=sgd train.precision=fp32"
    assert planned(overrides).stages[0].optimizer_gib == 0
    with heavy_ball_as_sgd():
        stage = planned(overrides).stages[0]
    assert stage.optimizer_gib == stage.weights_gib
