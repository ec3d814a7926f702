"""What each backend supports, as plain data for planning, diagnosis and tracking."""

from dataclasses import dataclass

from trainer.config.schema import ModelConfig


@dataclass(frozen=True)
class BackendSpec:
    """Callers ask for a property, never for the name. `trainer.backends.NAME` has the code."""

    name: str
    supports_tp: bool = False
    supports_cp: bool = False
    supports_lora: bool = False
    supports_compile: bool = False
    supports_selective: bool = False  # selective recomputation
    supports_losses: bool = False  # its head gives logits; otherwise the model has its own loss
    supports_trees: bool = False  # it takes microbatches of any length; otherwise only rows
    masks_documents: bool = False  # its attention stays within documents, and so costs less
    has_uniform_layers: bool = False  # its layers are of few kinds, however many there are
    has_own_initializer: bool = False  # the model's code draws its weights, not Stagewise
    has_flat_hidden: bool = True  # hidden states are (tokens, hidden), with no axis for sequences
    computes: bool = True  # otherwise its layers sleep, as long for a microbatch of any size


NATIVE = BackendSpec(
    "native",
    supports_tp=True,
    supports_cp=True,
    supports_lora=True,
    supports_compile=True,
    supports_selective=True,
    supports_losses=True,
    supports_trees=True,
    masks_documents=True,
    has_uniform_layers=True,
)
TRANSFORMERS = BackendSpec(
    "transformers",
    supports_lora=True,
    supports_compile=True,
    supports_losses=True,
    supports_trees=True,
    masks_documents=True,
)
CUSTOM = BackendSpec("custom", has_own_initializer=True, has_flat_hidden=False)
EMULATED = BackendSpec("emulated", computes=False)
BACKENDS = {spec.name: spec for spec in (NATIVE, TRANSFORMERS, CUSTOM, EMULATED)}


def configured_backend(model: ModelConfig) -> BackendSpec:
    """The backend that a config names. An imported model is native until `model.backend` is set."""
    return BACKENDS.get(model.kind) or BACKENDS.get(model.backend, NATIVE)
