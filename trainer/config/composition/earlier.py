"""What a config takes over from the run of --from, and what it leaves behind."""

from collections.abc import Iterator
from pathlib import Path

from trainer.config import keys, stored
from trainer.config.composition.interpolation import literal
from trainer.config.composition.suggestions import loss_suggestions
from trainer.config.elastic import with_open_layout
from trainer.config.keys import Values, show
from trainer.config.overrides import Choices
from trainer.config.presets import Presets
from trainer.config.schema import OUTPUTS, Config
from trainer.console.redaction import REDACTED

_SPLITTING = {"mesh.pp", "mesh.tp", "mesh.cp"}


def earlier_values(config: Config, command_line: Choices, presets: Presets) -> Values:
    """An earlier run's config, less its folder and the devices that it happened to find."""
    values = keys.values_of(with_open_layout(config) if config.launcher.min_nodes else config)
    values |= {"run.dir": None, "run.name": None, "hardware.devices": None}
    values["checkpoint.new_data"] = False  # it allowed one change of the data, and not every one
    if config.hardware.kind == "auto":
        values = {k: v for k, v in values.items() if not k.startswith("hardware.")} | {
            "hardware.stages": config.hardware.stages,
            "hardware.p2p_latency_ms": config.hardware.p2p_latency_ms,
            "hardware.network_gbit_per_s": config.hardware.network_gbit_per_s,
            "hardware.links": config.hardware.links,
            "hardware.price_per_hour": config.hardware.price_per_hour,
        }
    if config.hardware.device == "cuda" and _SPLITTING & set(command_line.values):
        values["mesh.dp"] = None
    other_start = "model.config" if config.model.pretrained else "model.pretrained"
    if command_line.values.get(other_start):
        del values["optim.lr"]  # a rate for random weights would wreck pretrained ones
        values["model.suggests"] = presets.values({"model": "hf"})["model.suggests"]
    if command_line.values.get("lora.rank") == 0:
        values["lora.also_train"] = None  # the run may have chosen them, and now all weights train
    return stored.map_text(values, literal)


def for_another_loss(values: Values, before: Values, given: Values, presets: Presets) -> Values:
    """Drop the earlier run's trunks, and its values where either loss has defaults of its own."""
    own_floor = {"optim.min_lr": given.get("optim.min_lr")}
    outdated = {*loss_suggestions(before), *loss_suggestions(values | own_floor)}
    outdated.add("schedule.open_trunks")
    if "optim.lr" in outdated:  # the floor was chosen for that rate
        outdated.add("optim.min_lr")
    kept = {key: value for key, value in values.items() if key in given or key not in outdated}
    if values.get("model.kind") == "hf":
        kept.setdefault("model.suggests", presets.values({"model": "hf"})["model.suggests"])
    return kept


def resumed_folder(folder: object, name: object) -> Path | None:
    """The folder of `run.dir` or `run.name`, if it has checkpoints."""
    if not (folder or name):
        return None
    path = Path(str(folder)).expanduser() if folder else OUTPUTS / str(name)
    return path if any(path.glob("checkpoints/step-*")) else None


def redacted_keys(values: Values, prefix: str = "") -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from redacted_keys(value, f"{prefix}{name}.")
        elif REDACTED in show(value):
            yield f"{prefix}{name}"
