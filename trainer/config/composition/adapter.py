"""The keys that follow from a PEFT adapter which a run starts from."""

from collections.abc import Callable

from trainer.config import stored
from trainer.config.composition.earlier import resumed_folder
from trainer.config.composition.interpolation import interpolate, literal
from trainer.config.composition.suggestions import with_suggestions
from trainer.config.keys import Values

AdapterKeys = Callable[[Values], Values]
STARTS = ("model.pretrained", "model.adapter")


def with_adapter(values: Values, given: Values, adapter_keys: AdapterKeys) -> Values:
    """An adapter's settings replace inherited ones. Those that are `given` are checked later."""
    resolved = interpolate(with_suggestions(values))
    if not resolved.get("model.adapter") and _began_without_adapter(resolved):
        return values
    taken = stored.map_text(adapter_keys(resolved), literal)
    return values | {k: v for k, v in taken.items() if not (k.startswith("lora.") and k in given)}


def _began_without_adapter(values: Values) -> bool:
    """A run stays on its bare model, though an adapter may lie beside that."""
    folder = resumed_folder(values.get("run.dir"), values.get("run.name"))
    file = folder and folder / "resolved.yaml"
    return bool(file and file.exists() and not stored.load(file).model.adapter)
