"""Hydra's sweeper and launcher, calling a function of ours once per job."""

import contextlib
import json
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, RangeSweep
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from trainer.config.overrides import is_for_hydra, is_sweep, key_of, quote
from trainer.config.request import Request
from trainer.console import redaction
from trainer.errors import InputError

MAX_CELLS = 10_000

Record = dict[str, Any]
"""What a job has to tell, as JSON. Its `objective` goes to the sweeper; `last` ends the sweep."""

Job = Callable[[Request, list[str]], Record]


@dataclass(frozen=True)
class Grid:
    """A request, split into what all jobs share and what the sweeper is told."""

    shared: Request
    varied: list[str]
    for_hydra: list[str]
    adaptive: bool  # whether the sweeper reads each job's objective
    fixed: frozenset[str]  # the keys for which the sweeper has only one value

    @classmethod
    def of(cls, request: Request) -> "Grid":
        sweeper = request.hydra_settings().sweeper
        listed = {key_of(str(key)) for key in sweeper.get("params") or ()}
        shared = []
        varied = []
        for_hydra = []
        for override in request.normalized():
            key = key_of(override)
            if is_sweep(override) or key in listed:
                varied.append(override)
            elif not is_for_hydra(override):
                shared.append(override)
            if override not in varied and (is_for_hydra(override) or key == "experiment"):
                for_hydra.append(override)
        if "run.dir" in listed | set(map(key_of, varied)):
            raise InputError("run.dir is the sweep's own folder, so it cannot be swept. Give one.")
        adaptive = not sweeper._target_.endswith(".BasicSweeper")
        params = [f"{key}={values}" for key, values in (sweeper.get("params") or {}).items()]
        swept = {key_of(override): override for override in (*params, *varied)}
        _check_size(sweeper, swept, adaptive)
        fixed = frozenset(key for key, override in swept.items() if not is_sweep(override))
        return cls(replace(request, overrides=tuple(shared)), varied, for_hydra, adaptive, fixed)

    def run(self, job: Job, folder: Path) -> list[Record]:
        """A launcher plugin may run jobs on other hosts, so the records come back as files."""
        settings = [f"hydra.sweep.dir={quote(str(folder))}", "hydra.sweep.subdir=."]
        settings += ["hydra.output_subdir=null", "hydra.job.chdir=false", "hydra.mode=MULTIRUN"]
        overrides = [*self.for_hydra, *settings, *self.varied]
        with tempfile.TemporaryDirectory(prefix=".jobs-", dir=folder) as records:
            task = _Task(job, self.shared, Path(records))
            try:
                self.shared.application().multirun(self.shared.presets.primary, task, overrides)
            except _Ended:
                if task.unwritable:
                    raise task.unwritable from None
            except (HydraException, OmegaConfBaseException) as error:
                raise InputError(f"Hydra cannot run this sweep: {error}") from None
            except ValueError:
                # Optuna raises this where no job gave an objective. The table says why none did.
                if not task.told() or any("objective" in record for record in task.told()):
                    raise
            finally:
                _redact_hydras_record(folder)
            return task.told()


def _check_size(sweeper: DictConfig, overrides: dict[str, str], adaptive: bool) -> None:
    """Count the jobs before Hydra makes a list of them."""
    counts = {key: _value_count(override, adaptive) for key, override in overrides.items()}
    if adaptive:  # it draws from the values, and does not try their every combination
        trials = sweeper.get("n_trials")
        counts["hydra.sweeper.n_trials"] = trials if isinstance(trials, int) else 1
    cells = max(counts.values()) if adaptive else math.prod(counts.values())
    if cells > MAX_CELLS:
        factors = ", ".join(f"{key} gives {n:,}" for key, n in counts.items() if n > 1)
        raise InputError(
            f"This sweep has {cells:,} jobs ({factors}), and the limit is {MAX_CELLS:,}. "
            "Sweep over fewer values, or split it into several sweeps."
        )


def _value_count(override: str, adaptive: bool) -> float:
    try:
        values = OverridesParser.create().parse_override(override).value()
    except HydraException:
        return 1  # the sweeper says what is wrong with it
    if isinstance(values, RangeSweep) and (values.shuffle or not adaptive):
        steps = (values.stop - values.start) / values.step if values.step else math.inf  # type: ignore[operator]
        return max(0, math.ceil(steps)) if math.isfinite(steps) else math.inf
    return len(values.list) if isinstance(values, ChoiceSweep) else 1


def _redact_hydras_record(folder: Path) -> None:
    """Hydra's sweeper stores the presets and the swept overrides as they are, secrets included."""
    path = folder / "multirun.yaml"
    with contextlib.suppress(FileNotFoundError, yaml.YAMLError):  # a job may be rewriting it
        tree = yaml.safe_load(path.read_bytes())
        redaction.learn(tree)
        if (clean := redaction.masked(tree)) != tree:
            path.write_text(yaml.safe_dump(clean, sort_keys=False))


class _Ended(BaseException):
    """Ends the sweep. Hydra would take an Exception for one failed job, and go on."""


@dataclass
class _Task:
    job: Job
    shared: Request
    records: Path
    unwritable: OSError | None = None

    def __call__(self, _: DictConfig) -> float | None:
        hydra = HydraConfig.get()
        varied = [o for o in hydra.overrides.task if o not in self.shared.overrides]
        try:
            if hydra.job.num == 0:
                _redact_hydras_record(self.records.parent)
            record = self.job(self.shared, varied)
            record["overrides"] = [redaction.redacted(override) for override in varied]
            (self.records / f"{hydra.job.num}.json").write_text(json.dumps(record))
        except OSError as error:  # the jobs that follow would fare no better
            self.unwritable = error
            raise _Ended from None
        if record.get("last"):
            raise _Ended
        return record.get("objective")

    def told(self) -> list[Record]:
        files = sorted(self.records.iterdir(), key=lambda file: int(file.stem))
        return [json.loads(file.read_text()) for file in files]
