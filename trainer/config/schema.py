"""The typed config. `None` leaves a value to Stagewise; `kind` is the option chosen in a group."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ModelConfig:
    kind: str = "builtin"  # builtin, hf, custom, emulated
    family: str | None = None
    layers: int | None = None
    hidden: int | None = None
    heads: int | None = None
    kv_heads: int | None = None  # default: heads
    mlp: int | None = None  # default: 4 x hidden for gpt2, about 8/3 x hidden otherwise
    vocab: int | None = None
    tie_embeddings: bool | None = None
    dropout: float | None = None
    attention_dropout: float = 0.0  # only planned: training refuses a rate
    rope_theta: float | None = None
    norm_eps: float | None = None
    init_std: float | None = None
    attention: str = "fused"
    sliding_window: int | None = None  # the tokens that a query sees, itself included
    pretrained: str | None = None
    revision: str | None = None  # a branch, tag or commit on the hub
    _target_: str | None = None
    args: dict[str, Any] = field(default_factory=dict)
    forward_ms: float | None = None
    input_grad_ms: float | None = None
    weight_grad_ms: float | None = None
    layer_factors: list[float] | None = None
    slow_ranks: list[int] | None = None
    slow_factor: float | None = None


@dataclass(frozen=True)
class MeshConfig:
    pp: int | None = None
    tp: int | None = None
    dp: int | None = None
    sequence_parallel: bool | None = None


@dataclass(frozen=True)
class ScheduleConfig:
    kind: str = "auto"
    microbatches: int | None = None
    chunks: int | None = None


@dataclass(frozen=True)
class PartitionConfig:
    kind: str = "profile"
    cuts: list[float] | None = None
    from_run: str | None = None


@dataclass(frozen=True)
class MemoryConfig:
    kind: str = "auto"
    budget_gib: float | None = None
    zero: int | str = "auto"


@dataclass(frozen=True)
class DataConfig:
    path: Any = None
    dataset: str | None = None
    subset: str | None = None
    split: str | None = None  # default: train
    eval_split: str | None = None
    fields: dict[str, str] | None = None  # the column of each role, as in {prompt: question}
    format: str = "auto"
    field: str | None = None
    tokenizer: str | None = None
    chat_template: str | None = None
    seq_len: int = 128
    shuffle: bool = True
    document_mask: bool = True
    eos_id: int | None = None
    eval_path: Any = None
    eval_fraction: float = 0.0


@dataclass(frozen=True)
class OptimConfig:
    kind: str = "adamw"
    lr: float = 3e-4
    betas: list[float] = field(default_factory=lambda: [0.9, 0.95])  # sgd: betas[0] is the momentum
    eps: float = 1e-8
    weight_decay: float = 0.1
    clip: float = 1.0  # 0 is off
    warmup_steps: int = 0
    lr_decay: str = "cosine"
    decay_steps: int | None = None  # min_lr holds after so many steps; default: all
    decay_fraction: float = 0.2  # the share of the run over which wsd decays
    min_lr: float = 0.0
    lr_scaling: str = "none"
    reference_batch_size: int | None = None


@dataclass(frozen=True)
class HardwareConfig:
    kind: str = "auto"
    device: str | None = None  # cpu or cuda: what the ranks run on
    devices: int | None = None
    p2p_latency_ms: float | None = None
    gpu_name: str | None = None  # a part of the name that nvidia-smi gives this GPU
    memory_gib: float | None = None  # of one GPU; on a CPU, of the host that the ranks share
    peak_tflops: float | None = None  # dense bf16
    fp32_tflops: float | None = None
    memory_gb_per_s: float | None = None
    devices_per_node: int | None = None
    intra_node_gb_per_s: float | None = None  # per device, in one direction
    inter_node_gb_per_s: float | None = None
    matmul_efficiency: float | None = None  # the shares of the peaks that large operations reach
    attention_efficiency: float | None = None
    bandwidth_efficiency: float | None = None
    kernel_us: float | None = None
    message_us: float | None = None
    host_memory_gib: float | None = None  # of one node
    host_gb_per_s: float | None = None  # between one device and its host
    price_per_hour: float | None = None  # of one device


@dataclass(frozen=True)
class LauncherConfig:
    kind: str = "local"
    hostfile: str | None = None
    max_restarts: int = 0
    nodes: int | None = None
    gpus_per_node: int | None = None
    time: str | None = None
    partition: str | None = None
    account: str | None = None
    setup: list[str] = field(default_factory=list)
    sbatch: dict[str, Any] = field(default_factory=dict)
    signal_s: int | None = None
    dry_run: bool = False


@dataclass(frozen=True)
class TrainConfig:
    steps: int | None = None
    epochs: float | None = None
    tokens: int | None = None
    batch_ramp: list[list[int]] = field(default_factory=list)  # pairs of last step and batch
    global_batch_size: int | None = None
    micro_batch_size: int | None = None
    precision: str = "auto"
    seed: int = 0
    eval_every: int = 0  # 0: only after the last step
    eval_batches: int | None = None  # default: up to 128 sequences, whatever the batch
    eval_at_start: bool = False
    noise_scale_every: int = 0  # 0 is off
    hang_timeout_s: float = 600.0


@dataclass(frozen=True)
class RunConfig:
    dir: str | None = None
    name: str | None = None
    objective: str | None = None


@dataclass(frozen=True)
class CheckpointConfig:
    enabled: bool = True
    every: int = 500  # 0: only after the last step
    keep: int = 2
    keep_every: int = 0
    resume: str = "auto"
    init_from: str | None = None
    background: bool = True
    keep_best: bool = False
    new_data: bool = False


@dataclass(frozen=True)
class LoraConfig:
    rank: int = 0
    alpha: float | None = None  # default: 2 x rank
    targets: list[str] | None = None  # default: every projection in the layers
    also_train: list[str] = field(default_factory=list)  # any of embedding and head


@dataclass(frozen=True)
class WandbConfig:
    mode: str = "auto"
    project: str = "stagewise"
    entity: str | None = None
    group: str | None = None
    tags: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class DeepSpeedConfig:
    reduce_bucket_size: int = 50_000_000
    communication_data_type: str = "fp32"


@dataclass(frozen=True)
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    mesh: MeshConfig = field(default_factory=MeshConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    partition: PartitionConfig = field(default_factory=PartitionConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    data: DataConfig = field(default_factory=DataConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    hardware: HardwareConfig = field(default_factory=HardwareConfig)
    launcher: LauncherConfig = field(default_factory=LauncherConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    run: RunConfig = field(default_factory=RunConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    deepspeed: DeepSpeedConfig = field(default_factory=DeepSpeedConfig)
