"""How long a save stalls training, in the background and in the foreground.

    python -m benchmarks.saves [--workload smollm2] [--rounds 5] [overrides]

One job saves in the two ways alternately, so that both meet the same load. A stall is the time that
the slowest rank spends in the call. Training goes on during a background save, and those steps are
timed too, because the writer may take processor time from them. Both saves of a round are of the
same state, so their files must have the same bits.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.peers.workloads import WORKLOADS, configure
from tests.pool import Ranks
from trainer.checkpoint.folder import checkpoints_folder, steps
from trainer.checkpoint.manifest import Position, open_checkpoint
from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.parallel.world import World
from trainer.training.describe import describe


def measure(world: World, config: Config, rounds: int) -> dict[str, list[float]]:
    from trainer.checkpoint.store import Checkpoints
    from trainer.training.session import Session, shared_plan

    model = describe(config)
    checkpoints = Checkpoints(config, model, world, {})
    session = Session(config, model, shared_plan(config, model, world).layout, world)
    seconds: dict[str, list[float]] = defaultdict(list)
    numbers, saves = itertools.count(1), itertools.count(1)

    def timed(name: str, work: Callable[[], object]) -> None:
        world.barrier()
        began = time.perf_counter()
        work()
        seconds[name].append(max(world.all_gather(time.perf_counter() - began)))

    def step() -> None:
        session.step(next(numbers), config.optim.lr)

    def save(background: bool) -> None:
        position = Position(next(saves), 0, 0)
        checkpoints.save(session.engine.store, position, None, background=background)

    step()
    for _ in range(rounds):
        timed("foreground stall", partial(save, False))
        timed("background stall", partial(save, True))
        timed("step during a save", step)
        checkpoints.wait()
        timed("step", step)
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workload", choices=WORKLOADS, default="smollm2")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        # With a checkpoint kept for every round, no save's time includes deleting an older one.
        overrides = ["partition=analytic", f"checkpoint.keep={2 * arguments.rounds}"]
        config = configure(arguments.workload, overrides + arguments.overrides, Path(temporary))
        ranks = Ranks(Mesh.of(config.mesh).size, config.hardware.device or "cpu")
        try:
            seconds = ranks.run(measure, config, arguments.rounds, deadline_s=3600)[0]
        finally:
            ranks.close()
        # A manifest lists the checksum of each file.
        saved = [open_checkpoint(path).manifest.files for path in steps(checkpoints_folder(config))]
    same = saved[0::2] == saved[1::2] and all(a != b for a, b in itertools.pairwise(saved[::2]))
    medians = {name: statistics.median(values) for name, values in seconds.items()}
    for name, values in seconds.items():
        print(f"{name:19} median {medians[name]:6.2f} s of", *(f"{v:.2f}" for v in values))
    share = medians["background stall"] / medians["foreground stall"]
    print(f"A background save stalls training for {share:.0%} of what a foreground save does.")
    print(f"Each background save has the bits of its own step: {'yes' if same else 'NO'}.")
