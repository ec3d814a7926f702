"""A run on three hosts that share no folder, and that are killed and cut off."""

import pytest
from safetensors.torch import load_file

from tests.launch.jobs import SMALL, STAGEWISE, losses, steps, wait_for
from tests.launch.network import linked_hosts, ssh_servers
from trainer.cli import main

pytestmark = pytest.mark.root

STEPS = 100
JOB = [*SMALL, "model.layers=3", "train.global_batch_size=6", f"train.steps={STEPS}"]


def test_the_losses_and_the_export_are_an_undisturbed_runs(launch, tmp_path):
    private = tmp_path / "private"
    private.mkdir()
    folder = private / "run"
    (tmp_path / "hostfile").write_text("alpha slots=1\nbeta slots=1\ngamma slots=1\n")
    cluster = ["launcher.hostfile=hostfile", "launcher.min_nodes=2", "train.hang_timeout_s=12"]
    command = [*STAGEWISE, *JOB, *cluster, "checkpoint.every=2", f"run.dir={folder}"]

    def reach(job, nodes, after):
        """Wait until the job has logged and saved a few steps on so many hosts."""

        def has_trained():
            rows = [row for row in steps(folder) if row["step"] > after]
            return sum(row["pipeline/nodes"] == nodes for row in rows) >= 6

        wait_for(lambda: has_trained() or job.process.poll() is not None)
        assert job.process.poll() is None, job.output
        return steps(folder)[-1]["step"]

    with linked_hosts("alpha", "beta", "gamma") as hosts:
        alpha, beta, gamma = hosts
        beta.private = gamma.private = private
        with ssh_servers(hosts, tmp_path / "ssh") as ssh:
            environment = {**ssh, "STAGEWISE_CACHE": str(private / "cache")}
            job = launch(alpha.command(*command, "mesh.pp=3"), environment)
            step = reach(job, nodes=3, after=0)
            gamma.kill()
            step = reach(job, nodes=2, after=step)
            job.kill()
            assert "not shared with beta, gamma" in job.output
            gamma.boot()

            job = launch(alpha.command(*command, "mesh.pp=1", "mesh.dp=3"), environment)
            reach(job, nodes=3, after=step)
            wait_for(lambda: any(folder.glob("checkpoints/.partial-step-*")))
            beta.set_links("down")
            assert "Going on without beta" in job.finish(0)
            wait_for(lambda: not any(host.programs() for host in hosts), 30)

    rows = steps(folder)
    assert [row["step"] for row in rows] == list(range(1, STEPS + 1))
    assert "stage/1/utilization" in rows[-1] and "stage/2/utilization" not in rows[-1]
    calm = tmp_path / "calm"
    assert main([*JOB, "mesh.pp=1", f"run.dir={calm}"]) == 0
    assert losses(folder) == pytest.approx(losses(calm), rel=1e-5)
    exports = []
    for run in (folder, calm):
        assert main(["export", str(run), f"{run}-model"]) == 0
        exports.append(load_file(f"{run}-model/model.safetensors"))
    assert all((exports[0][name] - exports[1][name]).abs().max() < 1e-4 for name in exports[1])
