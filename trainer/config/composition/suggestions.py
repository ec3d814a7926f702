"""The defaults that follow from the model, the loss and the optimizer."""

from trainer.config import rules
from trainer.config.keys import DEFAULTS, Values, unknown_key

_SAMPLE_STEPS = 200
_LORA_LR_FACTOR = 10
# With model.config, these replace what the option `hf` suggests for fine-tuning.
PRETRAINING = {"data.seq_len": 4096, "optim.lr": 3e-4, "optim.warmup_fraction": "auto"}
# A few steps at fine-tuning's rate can undo a model that is trained on preferences or rewards.
_LOSS_RATES = {"dpo": 1e-6, "simpo": 1e-6, "grpo": 1e-6, "reward": 1e-5}
# These decide other keys' defaults.
SUGGESTING = (
    *("model.suggests", "model.kind", "model.config", "lora.rank", "loss.kind"),
    *("optim.kind", "optim.min_lr", "optim.decay_steps"),
)


def with_suggestions(values: Values) -> Values:
    """The model's preset suggests a learning rate, context and length, where nobody set them."""
    values = dict(values)
    suggested = dict(values.pop("model.suggests", None) or {})
    for_muon = suggested.pop("muon", {})
    if values.get("optim.kind") == "muon":
        suggested |= for_muon
    for key in (*suggested, *values):
        if key not in DEFAULTS:
            raise unknown_key(key)
    if values.get("model.kind") == "hf" and values.get("lora.rank") and "optim.lr" in suggested:
        suggested["optim.lr"] *= _LORA_LR_FACTOR
    elif values.get("model.config"):
        suggested |= PRETRAINING
    suggested |= loss_suggestions(values)
    if "optim.warmup_steps" in values:
        suggested.pop("optim.warmup_fraction", None)
    own_data = values.get("data.path") or values.get("data.dataset")
    steps = suggested.pop("train.steps", None if own_data else _SAMPLE_STEPS)
    if all(values.get(key) in (None, "auto") for key in rules.LENGTH_KEYS):
        values |= {"train.steps": steps, "train.epochs": None if steps else 1}
    return suggested | values


def loss_suggestions(values: Values) -> Values:
    """These losses are for trained weights, which a config cannot tell from random ones."""
    if (kind := str(rules.kind_of("loss", values))) not in _LOSS_RATES:
        return {}
    # A mask would add noise to a difference of scores, and rule out sharing.
    suggested: Values = {"lora.dropout": 0.0}
    if rules.kind_of("model", values) in ("builtin", "hf"):
        suggested["model.dropout"] = 0.0
    factor = _LORA_LR_FACTOR if values.get("lora.rank") else 1
    suggested["optim.lr"] = float(f"{_LOSS_RATES[kind] * factor:g}")
    if kind == "grpo" and not (values.get("optim.min_lr") or values.get("optim.decay_steps")):
        suggested["optim.lr_decay"] = "constant"  # each round of rollouts extends the run
    return suggested
