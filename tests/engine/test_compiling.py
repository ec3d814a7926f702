"""model.compile: the kernels are built, checked, and used by all ranks or by none."""

from unittest.mock import patch

import pytest

from tests import cases
from tests.data.tree_records import write_records
from trainer.errors import InputError

JOB = "mesh.pp=1 model.layers=1 model.kv_heads=2 model.compile=true"


def _verified_and_repeated(world, overrides, trees):
    import torch

    def weights():
        session = cases.session(world, overrides)
        for step in (1, 2):
            session.step(step, 1e-2)
        return torch.cat([weight.flatten() for weight in session.engine.store.weights.values()])

    found, built = cases.checks(world, overrides), torch._dynamo.utils.counters["stats"]
    graphs, first = built["unique_graphs"], weights()
    found += cases.checks(world, f"{overrides} {trees}")
    return found, graphs, built["unique_graphs"], first.equal(weights())


@pytest.mark.compiler
def test_compiled_kernels_verify_and_repeat_their_bits(pool, tmp_path):
    """Trees of other lengths, with documents beyond `data.seq_len`, compile nothing anew."""
    trees = f"data.path={write_records(tmp_path)} data.max_len=48"
    ((checks, graphs, later, same),) = pool(1).run(_verified_and_repeated, JOB, trees)
    assert len(checks) == 24 and all(check.matches for check in checks)
    assert 7 <= graphs == later and same


def _broken(function):
    raise RuntimeError("No compiler was found.")


def _wrong(function):
    return (lambda gate, up: function(up, gate)) if function.__name__ == "swiglu" else function


def _settled(world, build, asked):
    """Only rank 1's compiler is at fault. Under `auto`, the ranks are taken for GPUs."""
    from dataclasses import replace

    from trainer.nn import fused
    from trainer.training import compiling

    config, model = cases.resolve(f"{JOB} mesh.dp=2", world.size)
    config = replace(config, model=replace(config.model, compile=asked))
    with (
        patch.object(fused, "build", build if world.rank else lambda function: function),
        patch.object(compiling, "_COMPILED_BY_DEFAULT", "cpu"),
        patch("trainer.console.say") as say,
    ):
        try:
            compiled = compiling.settle(config, model, world).model.compile
        except InputError as error:
            return str(error)
    return compiled, [call.args[0] for call in say.call_args_list]


@pytest.mark.parametrize(
    ("build", "cause"),
    [(_broken, "No compiler was found"), (_wrong, "the compiled mlp differs from the eager one")],
)
def test_one_rank_that_cannot_compile_makes_all_run_eagerly(pool, build, cause):
    (first, (notice,)), (second, _) = pool(2).run(_settled, build, None)
    assert first is second is False and "On rank 1" in notice and cause in notice
    for refusal in pool(2).run(_settled, build, True):
        assert cause in refusal and refusal.endswith("Use model.compile=false.")
