"""The typed config. `None` leaves a value to Stagewise; `kind` is the option chosen in a group.

Each field gives its default, what it affects, and its range. `fields.KeySpec` explains the terms.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.config.fields import Affects, key

MAX_MICROBATCHES = 65_536
MAX_OPEN_TRUNKS = 1023
MAX_RANKS = 2**20
OUTPUTS = Path("outputs")  # holds the folder of a run without run.dir

NOTHING = Affects.NOTHING
RESULT = Affects.RESULT
PLAN = Affects.PLAN | RESULT
COSTS = Affects.COSTS | PLAN
MODEL = Affects.MODEL | PLAN  # the cost keys of its units already tell the models' times apart
TOKENS = Affects.TOKENS | RESULT
DATA_ORDER = Affects.DATA_ORDER | RESULT


@dataclass(frozen=True)
class ModelConfig:
    kind: str = key("builtin", MODEL, choices=("builtin", "hf", "custom", "emulated"))
    family: str | None = key(None, MODEL, only="builtin")
    layers: int | None = key(None, MODEL, only="builtin emulated", required="N", most=4096)
    hidden: int | None = key(None, MODEL, only="builtin", most=2**20)
    heads: int | None = key(None, MODEL, only="builtin", most=2**20)
    kv_heads: int | None = key(None, MODEL, only="builtin", most=2**20)  # default: heads
    head_dim: int | None = key(None, MODEL, only="builtin", most=2**20)  # default: hidden / heads
    mlp: int | None = key(None, MODEL, only="builtin", most=2**24)  # default: the family's
    experts: int | None = key(None, MODEL, only="builtin", most=4096)
    experts_per_token: int | None = key(None, MODEL, only="builtin", most=4096)
    expert_mlp: int | None = key(None, MODEL, only="builtin", most=2**24)  # default: mlp
    router_loss: float | None = key(
        None, RESULT, only="builtin hf", zero=True, chosen_for="model.pretrained model.config"
    )
    router_bias_rate: float | None = key(
        None, RESULT, only="hf", zero=True, chosen_for="model.pretrained model.config"
    )
    vocab: int | None = key(None, MODEL, only="builtin", most=2**24)
    tie_embeddings: bool | None = key(None, MODEL, only="builtin")
    dropout: float | None = key(None, PLAN, only="builtin hf", zero=True, below_one=True)
    attention_dropout: float = key(0.0, MODEL, only="builtin", zero=True, below_one=True)
    rope_theta: float | None = key(None, MODEL, only="builtin")
    norm_eps: float | None = key(None, MODEL, only="builtin")
    init_std: float | None = key(None, PLAN, only="builtin")
    attention: str = key("fused", PLAN, only="builtin hf", choices=("fused", "unfused"))
    sliding_window: int | None = key(None, MODEL, only="builtin")
    compile: bool | None = key(None, PLAN, auto=True)  # default: on GPUs that can build it
    pretrained: str | None = key(
        None, MODEL, only="hf", required="NAME_OR_FOLDER", chosen_for="model.config", action="reads"
    )
    config: str | None = key(None, MODEL, only="hf", chosen_for="model.pretrained", action="reads")
    revision: str | None = key(None, MODEL, only="hf", chosen_for="model.pretrained model.config")
    adapter: str | None = key(
        None, RESULT, only="hf", chosen_for="model.pretrained model.config", action="reads"
    )
    backend: str = key(
        "auto",
        MODEL,
        only="hf",
        choices=("auto", "native", "transformers"),
        chosen_for="model.pretrained model.config",
    )
    _target_: str | None = key(
        None, MODEL, only="custom", required="MODULE.FUNCTION", action="imports and calls"
    )
    args: dict[str, Any] = key({}, MODEL, only="custom", secret=True, action="passes it")
    forward_ms: float | None = key(None, PLAN, only="emulated", zero=True)
    input_grad_ms: float | None = key(None, PLAN, only="emulated", zero=True)
    weight_grad_ms: float | None = key(None, PLAN, only="emulated", zero=True)
    layer_factors: list[float] | None = key(None, PLAN, only="emulated")
    slow_ranks: list[int] | None = key(None, PLAN, only="emulated", zero=True)
    slow_factor: float | None = key(None, PLAN, only="emulated")
    slow_steps: list[int] | None = key(None, RESULT, only="emulated")  # the first and the last


@dataclass(frozen=True)
class MeshConfig:
    pp: int | None = key(None, PLAN, most=1024)
    tp: int | None = key(None, PLAN, most=1024)
    dp: int | None = key(None, PLAN, most=65_536)
    sequence_parallel: bool | None = key(None, PLAN, chosen_for="mesh.tp")
    cp: int | None = key(None, PLAN, most=1024)
    ep: int | None = key(None, PLAN, most=4096, chosen_for="mesh.pp mesh.tp mesh.cp mesh.dp")
    tp_overlap: bool = key(True, PLAN)


@dataclass(frozen=True)
class ScheduleConfig:
    kind: str = key("auto", PLAN)
    microbatches: int | None = key(None, PLAN, most=MAX_MICROBATCHES)
    chunks: int | None = key(None, PLAN, most=1024, chosen_for="schedule.kind")
    balance: bool = key(True, RESULT)
    share_prefixes: bool = key(True, PLAN)
    open_trunks: int | None = key(
        None, PLAN, zero=True, most=MAX_OPEN_TRUNKS, chosen_for="train.micro_batch_tokens"
    )


@dataclass(frozen=True)
class PartitionConfig:
    kind: str = key("profile", PLAN, choices=("profile", "analytic", "uniform", "manual"))
    cuts: list[float] | None = key(
        None, PLAN, only="manual", required="[CUT,…]", zero=True, chosen_for="mesh.pp model.layers"
    )
    from_run: str | None = key(None, PLAN, only="profile", action="reads")
    rebalance: bool = key(False, RESULT)


@dataclass(frozen=True)
class MemoryConfig:
    kind: str = key("auto", PLAN, choices=("auto", "none", "selective", "recompute"))
    budget_gib: float | list[float] | None = key(None, PLAN)  # a list has one for each stage
    zero: int | str = key("auto", PLAN, choices=("auto", 0, 1))
    offload: str = key("none", PLAN, choices=("none", "optimizer"))


@dataclass(frozen=True)
class DataConfig:
    """The keys that name files or a tokenizer reach the data's fingerprint by their contents."""

    path: Any = key(None, RESULT, chosen_for="data.dataset", action="reads")
    dataset: str | None = key(None, RESULT, chosen_for="data.path", action="reads")
    subset: str | None = key(None, RESULT, chosen_for="data.path data.dataset")
    split: str | None = key(None, RESULT, chosen_for="data.path")  # default: train
    eval_split: str | None = key(
        None, RESULT, chosen_for="data.path data.eval_path data.eval_fraction"
    )
    fields: dict[str, str | None] | None = key(None, TOKENS)  # the column of each role, or none
    format: str = key("auto", TOKENS, choices=("auto", "text", "chat", "tokens"))
    field: str | None = key(None, TOKENS, auto=True)
    encoding: str = key("utf-8", TOKENS)  # of text files without a byte-order mark
    max_records: int | None = key(None, TOKENS)  # of each source
    tokenizer: str | None = key(None, RESULT, auto=True, action="reads")
    chat_template: str | None = key(None, RESULT, auto=True, action="reads")
    chat_template_kwargs: dict[str, Any] | None = key(None, TOKENS)
    turns: str | None = key(None, TOKENS, choices=("each", "joined"), auto=True)
    max_len: int | None = key(None, DATA_ORDER | PLAN, most=2**24)
    seq_len: int = key(128, DATA_ORDER | COSTS, most=2**24)
    shuffle: bool = key(True, DATA_ORDER)
    document_mask: bool = key(True, DATA_ORDER)
    eos_id: int | None = key(None, TOKENS, zero=True)
    eval_path: Any = key(None, RESULT, chosen_for="data.eval_split", action="reads")
    eval_fraction: float = key(
        0.0, DATA_ORDER, zero=True, below_one=True, chosen_for="data.eval_split"
    )


@dataclass(frozen=True)
class LossConfig:
    kind: str = key(
        "cross_entropy",
        PLAN,
        choices=("cross_entropy", "dpo", "simpo", "reward", "grpo", "distill", "custom"),
    )
    z_weight: float = key(0.0, RESULT, only="cross_entropy", zero=True)
    beta: float | None = key(None, RESULT, only="dpo simpo", required="NUMBER")
    sft_weight: float = key(0.0, RESULT, only="dpo", zero=True)
    margin: float = key(0.5, RESULT, only="simpo", zero=True)
    clip: list[float] = key([0.2, 0.2], RESULT, only="grpo", zero=True)  # below and above 1
    teacher: str | None = key(
        None, RESULT, only="distill", required="NAME_OR_FOLDER", action="reads"
    )
    top_k: int = key(64, PLAN, only="distill", most=2**24)
    _target_: str | None = key(
        None, RESULT, only="custom", required="MODULE.FUNCTION", action="imports and calls"
    )
    args: dict[str, Any] = key({}, RESULT, only="custom", secret=True, action="passes it")
    columns: list[str] = key([], RESULT, only="custom")


@dataclass(frozen=True)
class OptimConfig:
    kind: str = key("adamw", PLAN, choices=("adamw", "sgd", "muon"))
    lr: float = key(3e-4, RESULT, zero=True)
    betas: list[float] = key([0.9, 0.95], PLAN, zero=True, below_one=True)  # sgd's is [momentum]
    eps: float = key(1e-8, RESULT, only="adamw muon")
    momentum: float = key(0.95, RESULT, only="muon", zero=True, below_one=True)
    weight_decay: float = key(0.1, RESULT, zero=True)
    clip: float = key(1.0, RESULT, zero=True)  # 0 is off
    warmup_steps: int = key(0, RESULT, zero=True, chosen_for="optim.warmup_fraction")
    warmup_fraction: float | None = key(
        0.0, RESULT, zero=True, most=1, chosen_for="optim.warmup_steps"
    )
    lr_decay: str = key("cosine", RESULT, choices=("cosine", "linear", "wsd", "constant"))
    decay_steps: int | None = key(None, RESULT)  # min_lr holds after so many steps; default: all
    decay_fraction: float = key(0.2, RESULT, most=1, chosen_for="optim.lr_decay")  # for wsd
    min_lr: float = key(0.0, RESULT, zero=True)
    lr_scaling: str = key("none", RESULT, choices=("none", "sqrt", "linear"))
    reference_batch_size: int | None = key(None, RESULT)


@dataclass(frozen=True)
class HardwareConfig:
    kind: str = key("auto", PLAN)
    device: str | None = key(None, COSTS, choices=("cpu", "cuda"), auto=True)
    devices: int | None = key(None, PLAN, most=MAX_RANKS)
    stages: list[str] | None = key(None, PLAN)  # a hardware option for each stage
    p2p_latency_ms: float | None = key(None, PLAN, zero=True)
    gpu_name: str | None = key(None, PLAN)  # a part of the name that nvidia-smi gives this GPU
    memory_gib: float | None = key(None, PLAN)  # of one GPU, or of the host that CPU ranks share
    peak_tflops: float | None = key(None, PLAN)  # dense bf16
    fp32_tflops: float | None = key(None, PLAN)
    memory_gb_per_s: float | None = key(None, PLAN)
    devices_per_node: int | list[int] | None = key(None, PLAN, most=MAX_RANKS)  # or each node's
    intra_node_gb_per_s: float | None = key(None, PLAN)  # per device, in one direction
    inter_node_gb_per_s: float | None = key(None, PLAN)
    network_gbit_per_s: float | None = key(None, PLAN)  # of a node, whose devices share it
    links: list[list[float]] | None = key(None, PLAN, zero=True)  # two nodes, Gbit/s and ms each
    matmul_efficiency: float | None = key(None, PLAN, most=1)  # a share of the peak
    attention_efficiency: float | None = key(None, PLAN, most=1)
    bandwidth_efficiency: float | None = key(None, PLAN, most=1)
    kernel_us: float | None = key(None, PLAN, zero=True)
    message_us: float | None = key(None, PLAN, zero=True)
    hop_us: float | None = key(None, PLAN, zero=True)  # what each step of a ring adds to that
    host_memory_gib: float | None = key(None, Affects.PLAN)  # of one node
    host_gb_per_s: float | None = key(None, Affects.PLAN)  # between one device and its host
    price_per_hour: float | None = key(None, NOTHING, zero=True)  # of one device


@dataclass(frozen=True)
class LauncherConfig:
    kind: str = key("local", RESULT, choices=("local", "hostfile", "slurm"))
    hostfile: str | None = key(
        None, RESULT, only="hostfile", required="FILE", action="logs in to the hosts in"
    )
    max_restarts: int = key(0, NOTHING, zero=True)
    min_nodes: int | None = key(None, NOTHING, only="hostfile slurm", most=65_536)
    nodes: int | None = key(None, RESULT, only="slurm", most=65_536)
    gpus_per_node: int | None = key(None, PLAN, only="slurm", zero=True, most=1024)
    time: str | None = key(None, NOTHING, only="slurm")
    partition: str | None = key(None, NOTHING, only="slurm")
    account: str | None = key(None, NOTHING, only="slurm")
    setup: list[str] = key([], NOTHING, only="slurm", secret=True, action="runs the shell lines")
    sbatch: dict[str, Any] = key({}, NOTHING, only="slurm", secret=True, action="gives sbatch")
    signal_s: int | None = key(None, NOTHING, only="slurm")
    dry_run: bool = key(False, NOTHING, only="slurm")


@dataclass(frozen=True)
class TrainConfig:
    steps: int | None = key(None, RESULT, chosen_for="train.epochs train.tokens")
    epochs: float | None = key(None, RESULT, chosen_for="train.steps train.tokens")
    tokens: int | None = key(None, RESULT, chosen_for="train.steps train.epochs")
    batch_ramp: list[list[int]] = key([], PLAN)  # pairs of a last step and its global batch
    global_batch_size: int | None = key(None, PLAN, most=2**24)
    micro_batch_size: int | None = key(None, PLAN, most=2**24)
    micro_batch_tokens: int | None = key(None, PLAN, most=2**24)
    precision: str = key("auto", COSTS, choices=("auto", "fp32", "bf16"))
    seed: int = key(0, DATA_ORDER, zero=True)
    eval_every: int = key(0, RESULT, zero=True)  # 0: only after the last step
    eval_batches: int | None = key(None, RESULT)  # default: 128 sequences; all in `eval`
    eval_at_start: bool = key(False, RESULT)
    samples: int = key(0, RESULT, zero=True, most=1024)  # answered at each evaluation
    noise_scale_every: int = key(0, PLAN, zero=True)  # 0 is off
    hang_timeout_s: float = key(600.0, NOTHING)


@dataclass(frozen=True)
class RunConfig:
    dir: str | None = key(None, NOTHING)
    name: str | None = key(None, RESULT)  # two jobs of a sweep may differ in nothing else
    objective: str | None = key(None, NOTHING)


@dataclass(frozen=True)
class CheckpointConfig:
    enabled: bool = key(True, RESULT)
    every: int = key(500, NOTHING, zero=True)  # 0: only after the last step
    every_minutes: float = key(30.0, NOTHING, zero=True)  # 0 is off
    keep: int | None = key(None, NOTHING)  # default: as the resumed run had it, or else 2
    keep_every: int | None = key(None, NOTHING, zero=True)  # likewise, or else 0
    resume: str = key("auto", RESULT, chosen_for="checkpoint.init_from", action="reads")
    init_from: str | None = key(None, RESULT, action="reads")
    background: bool = key(True, NOTHING)
    keep_best: bool | None = key(None, NOTHING)  # default: as the resumed run had it, or else off
    new_data: bool = key(False, NOTHING)


@dataclass(frozen=True)
class LoraConfig:
    rank: int = key(0, MODEL | COSTS, zero=True, most=2**20)
    alpha: float | None = key(None, MODEL)  # default: 2 x rank
    targets: list[str] | None = key(None, MODEL)  # default: every projection in the layers
    also_train: list[str] | None = key(None, MODEL)  # default: the tables that the data needs
    quantize: str = key("none", MODEL | COSTS, choices=("none", "nf4"))
    dropout: float = key(0.0, PLAN, zero=True, below_one=True)


@dataclass(frozen=True)
class WandbConfig:
    mode: str = key("auto", NOTHING, choices=("auto", "online", "offline", "disabled"))
    project: str = key("stagewise", NOTHING)
    entity: str | None = key(None, NOTHING, action="reports to")
    group: str | None = key(None, NOTHING)
    tags: list[str] = key([], NOTHING)


@dataclass(frozen=True)
class DeepSpeedConfig:
    reduce_bucket_size: int = key(50_000_000, PLAN)
    communication_data_type: str = key("fp32", PLAN, choices=("fp32", "bf16"))


@dataclass(frozen=True)
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    mesh: MeshConfig = field(default_factory=MeshConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    partition: PartitionConfig = field(default_factory=PartitionConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    data: DataConfig = field(default_factory=DataConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    hardware: HardwareConfig = field(default_factory=HardwareConfig)
    launcher: LauncherConfig = field(default_factory=LauncherConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    run: RunConfig = field(default_factory=RunConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    deepspeed: DeepSpeedConfig = field(default_factory=DeepSpeedConfig)
