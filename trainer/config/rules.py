"""Which keys go with which option, and the rules between keys that need no model or machine."""

import itertools
import math
import re
from operator import attrgetter

from trainer.config.elastic import check_min_nodes
from trainer.config.keys import DEFAULTS, MAX_RANKS, SPECS, Values, either, show
from trainer.config.schema import Config, DataConfig, HardwareConfig, TrainConfig, WandbConfig
from trainer.errors import InputError

_KINDS = {key: spec.only.split() for key, spec in SPECS.items() if spec.only}
LENGTH_KEYS = ("train.steps", "train.epochs", "train.tokens")
HELD_OUT_KEYS = ("data.eval_path", "data.eval_split", "data.eval_fraction")
_NAMING_A_LOSS = ("loss.teacher", "loss._target_")
_SET_NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)
_METRIC = re.compile(rf"(train|eval|pipeline|stage/\d+|eval/(?P<set>{_SET_NAME.pattern}))/\w+")
_MAX_TAG = 64
_PROJECT = re.compile(r"[^/\\#?%:]{1,128}")


def kind_of(group: str, values: Values) -> str:
    return values.get(f"{group}.kind") or DEFAULTS[f"{group}.kind"]


def is_stray(key: str, value: object, values: Values) -> bool:
    """Whether the key is set, although the option that `values` chooses has no use for it."""
    unset = value in (None, "auto", DEFAULTS.get(key))
    return key in _KINDS and not unset and kind_of(key.split(".")[0], values) not in _KINDS[key]


def implied_options(given: Values, below: Values) -> dict[str, str]:
    """The options that the given keys choose, because they apply to no other option."""
    stray = [key for key, value in given.items() if is_stray(key, value, below)]
    if kind_of("loss", below) != DEFAULTS["loss.kind"]:  # a setting never replaces a chosen loss
        stray = [key for key in stray if key in _NAMING_A_LOSS or not key.startswith("loss.")]
    stray.sort(key=lambda key: -len(_KINDS[key]))  # a key of one option has the last word
    return {key.split(".")[0]: _KINDS[key][0] for key in stray if _KINDS[key][0] != "builtin"}


def check_options(values: Values) -> None:
    def option(group: str, kind: str) -> str:
        return "a built-in model" if kind == "builtin" else f"{group}={kind}"

    for key, value in values.items():
        if is_stray(key, value, values):
            group = key.split(".")[0]
            raise InputError(
                f"{key}={show(value)} does not apply to "
                f"{option(group, kind_of(group, values))}. "
                f"Leave it out, or use {either(option(group, kind) for kind in _KINDS[key])}."
            )
    for key, kinds in _KINDS.items():
        group = key.split(".")[0]
        example = SPECS[key].required
        kind = kind_of(group, values)
        if key == "model.pretrained" and values.get("model.config"):
            continue
        if example and kind in kinds and values.get(key) in (None, "auto"):
            raise InputError(f"With {option(group, kind)}, give {key}={example}.")


def check(config: Config) -> None:
    optim = config.optim
    name = config.run.name
    _check_exclusive(config, "set the run's length", *LENGTH_KEYS)
    _check_exclusive(config, "name the model", "model.pretrained", "model.config")
    _check_exclusive(config, "set the warm-up", "optim.warmup_steps", "optim.warmup_fraction")
    _check_muon(config)
    _check_ramp(config.train)
    _check_data(config)
    if optim.lr_decay != "wsd" and optim.decay_fraction != DEFAULTS["optim.decay_fraction"]:
        raise InputError(
            f"optim.decay_fraction={show(optim.decay_fraction)} does not apply to "
            f"optim.lr_decay={optim.lr_decay}. Leave it out, or use optim.lr_decay=wsd."
        )
    if config.checkpoint.keep_best and not config.checkpoint.enabled:
        raise InputError(
            "checkpoint.keep_best=true has nothing to keep with checkpoint.enabled=false. "
            "Leave one of them out."
        )
    if len(optim.betas) not in ((1, 2) if optim.kind == "sgd" else (2,)):
        raise InputError(
            f"optim.betas={show(optim.betas)} is not a pair. Use optim.betas=[0.9,0.95]."
        )
    if len(config.loss.clip) not in (1, 2):
        raise InputError(
            f"loss.clip={show(config.loss.clip)} is not a bound below 1 and one above it. Use "
            "'loss.clip=[0.2,0.2]'."
        )
    if optim.min_lr > optim.lr:
        raise InputError(
            f"optim.min_lr={optim.min_lr} is above optim.lr={optim.lr}, from which the rate "
            "decays. Lower optim.min_lr."
        )
    if optim.lr_scaling != "none" and not optim.reference_batch_size:
        raise InputError(
            f"optim.lr_scaling={optim.lr_scaling} needs optim.reference_batch_size: the global "
            "batch that optim.lr was tuned for."
        )
    if config.lora.rank and config.model.kind not in ("builtin", "hf"):
        raise InputError(
            f"lora.rank={config.lora.rank} does not apply to model={config.model.kind}: LoRA "
            "adapts the built-in and Hugging Face families. Use lora.rank=0."
        )
    if config.model.adapter and config.model.config:
        raise InputError(
            f"model.adapter={config.model.adapter} needs the weights that it was trained on, and "
            "model.config draws random ones. Use model.pretrained in place of model.config."
        )
    if config.lora.also_train and not config.lora.rank:
        raise InputError(
            f"lora.also_train={show(config.lora.also_train)} applies only to LoRA, and with "
            "lora.rank=0 all weights are trained. Leave it out, or add lora.rank=16."
        )
    if config.lora.quantize != "none" and not config.lora.rank:
        raise InputError(
            f"lora.quantize={config.lora.quantize} applies only to LoRA's frozen base, and with "
            "lora.rank=0 all weights are trained. Leave it out, or add lora.rank=16."
        )
    if (steps := config.model.slow_steps) is not None and (len(steps) != 2 or steps[0] > steps[1]):
        raise InputError(
            f"model.slow_steps={show(steps)} is not a first and a last step. Write it as in "
            "'model.slow_steps=[30,60]'."
        )
    if name and not config.run.dir and (name.startswith("/") or ".." in name.split("/")):
        raise InputError(f"run.name={name} leads out of outputs/. Use run.dir for a path.")
    _check_objective(config)
    _check_ranks(config, "mesh.pp", "mesh.tp", "mesh.cp", "mesh.dp")
    _check_ranks(config, "launcher.nodes", "launcher.gpus_per_node")
    check_min_nodes(config)
    _check_network(config.hardware)
    _check_wandb(config.wandb)


def named_sets(data: DataConfig) -> dict[str, object]:
    """The held-out sets that `data.eval_path` names. A mapping with `path` is one source."""
    sets = data.eval_path
    return sets if isinstance(sets, dict) and "path" not in sets else {}


def holds_out(data: DataConfig) -> bool:
    """Whether the config gives any held-out data."""
    return bool(data.eval_path or data.eval_split or data.eval_fraction)


def _check_exclusive(config: Config, purpose: str, *keys: str) -> None:
    given = [f"{key}={show(value)}" for key in keys if (value := attrgetter(key)(config))]
    if len(given) > 1:
        raise InputError(f"{given[0]} and {given[1]} both {purpose}. Leave one out.")


def _check_muon(config: Config) -> None:
    if config.optim.kind != "muon":
        return
    if config.model.kind not in ("builtin", "hf"):
        raise InputError(
            f"optim=muon does not apply to model={config.model.kind}, which does not say which "
            "of its parameters are the layers' matrices. Use optim=adamw."
        )
    if config.lora.rank:
        raise InputError(
            f"optim=muon does not go with lora.rank={config.lora.rank}: it updates the layers' "
            "whole matrices, which LoRA freezes. Use optim=adamw, or lora.rank=0."
        )


def _check_data(config: Config) -> None:
    data = config.data
    _check_exclusive(config, "name the training data", "data.path", "data.dataset")
    for other in ("data.eval_path", "data.eval_fraction"):
        _check_exclusive(config, "choose the held-out data", "data.eval_split", other)
    for name in ("subset", "split", "eval_split"):
        if (value := getattr(data, name)) and not data.dataset:
            raise InputError(
                f"data.{name}={value} applies only to a Hugging Face data set. Leave it out, or "
                "give data.dataset=NAME_OR_FOLDER in place of data.path."
            )
    for name in named_sets(data):
        if not (isinstance(name, str) and _SET_NAME.fullmatch(name)):
            raise InputError(
                f"data.eval_path names a set {name}. The name becomes part of a metric's name, so "
                "use text of up to 64 letters, digits, _, - and ., as in {web:web.jsonl}."
            )
    for key in ("train.eval_at_start", "train.samples", "checkpoint.keep_best"):
        if (given := attrgetter(key)(config)) and not holds_out(data):
            raise InputError(
                f"{key}={show(given)} needs held-out data. Add data.eval_fraction=0.01, or give "
                f"{'data.eval_split=SPLIT' if data.dataset else 'data.eval_path=FILE'}."
            )
    if config.train.samples and (reason := why_no_generation(config)):
        raise InputError(
            f"train.samples={config.train.samples} needs a model that generates, but {reason}. "
            "Leave it out."
        )


def why_no_generation(config: Config) -> str | None:
    if config.loss.kind == "reward":
        return "a model of loss=reward gives scores, and no tokens"
    if config.model.kind in ("custom", "emulated"):
        return f"model={config.model.kind} gives a loss, and no logits"
    return None


def _check_ramp(train: TrainConfig) -> None:
    ramp = train.batch_ramp
    if any(len(pair) != 2 for pair in ramp):
        raise InputError(
            f"train.batch_ramp={show(ramp)} is not a list of [last step,global batch] pairs. "
            "Write it as in 'train.batch_ramp=[[100,4],[300,8]]'."
        )
    for (earlier, _), (later, _) in itertools.pairwise(ramp):
        if later <= earlier:
            raise InputError(
                f"train.batch_ramp={show(ramp)} has step {later} after step {earlier}. Each pair "
                "gives the last step of its batch size, so list them by rising step."
            )


def _check_objective(config: Config) -> None:
    if not (objective := config.run.objective):
        return
    if not (metric := _METRIC.fullmatch(objective)):
        raise InputError(
            f"run.objective={objective} is not a metric's name. Use one such as "
            "eval/loss, train/loss or train/step_s."
        )
    if metric["set"] and metric["set"] not in (names := named_sets(config.data)):
        raise InputError(
            f"run.objective={objective} needs a held-out set called {metric['set']} in "
            f"data.eval_path. Use run.objective="
            f"{either([*(f'eval/{name}/loss' for name in names), 'eval/loss'])}."
        )


def _check_ranks(config: Config, *keys: str) -> None:
    factors = {key: n for key in keys if (n := attrgetter(key)(config))}
    if (ranks := math.prod(factors.values())) > MAX_RANKS:
        raise InputError(
            f"{' × '.join(f'{key}={n}' for key, n in factors.items())} makes {ranks:,} ranks, and "
            f"the limit is {MAX_RANKS:,}. Lower one of them."
        )


def _check_network(hardware: HardwareConfig) -> None:
    sizes = hardware.devices_per_node
    if isinstance(sizes, list) and not 0 < sum(sizes) <= MAX_RANKS:
        raise InputError(
            f"hardware.devices_per_node lists {sum(sizes):,} devices, and a job has 1 to "
            f"{MAX_RANKS:,}. Give each node's number, as in 'hardware.devices_per_node=[2,1]'."
        )
    for link in hardware.links or ():
        if len(link) != 4 or link[0] % 1 or link[1] % 1 or link[0] == link[1] or not link[2]:
            raise InputError(
                f"hardware.links has {show(link)}, which is not two different nodes, a rate above "
                "0 in Gbit/s and a delay in ms. Write it as in 'hardware.links=[[0,1,0.9,20]]'."
            )


def _check_wandb(wandb: WandbConfig) -> None:
    """W&B itself refuses these only once the run is under way, and then keeps nothing."""
    if not _PROJECT.fullmatch(wandb.project):
        entity, _, name = wandb.project.partition("/")
        way_out = "Choose another name."
        if entity and _PROJECT.fullmatch(name):
            way_out = f"Use wandb.entity={entity} wandb.project={name}."
        raise InputError(
            f"wandb.project={wandb.project} is not a name that W&B takes: it allows up to 128 "
            f"characters, and none of / \\ # ? % or :. {way_out}"
        )
    for tag in wandb.tags:
        if len(tag) > _MAX_TAG:
            raise InputError(f"wandb.tags holds {tag}. W&B allows {_MAX_TAG} characters a tag.")
