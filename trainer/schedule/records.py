"""What the ranks measured in one step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from trainer.schedule.actions import ActionKind
from trainer.schedule.timeline import Timeline


@dataclass(frozen=True)
class ReplicaLoad:
    """What the data gave one replica to do in a step."""

    microbatches: int = 0
    document_tokens: int = 0
    computed_tokens: int = 0
    trained_tokens: int = 0
    # What each microbatch should cost beside the others. It is empty if all cost the same.
    microbatch_costs: tuple[float, ...] = ()
    # Each microbatch's tokens, pairs and targets. It is empty for rows, whose shape the plan has.
    microbatch_sizes: Sequence[Sequence[float]] = ()
    parents: tuple[int, ...] = ()  # the trunk that each microbatch reads, or -1; may be empty


@dataclass(frozen=True)
class RankStep:
    """One rank's step. The times from `forward_s` to `optimizer_s`, `cp_s` and `ep_s` are apart."""

    rank: int
    stage: int
    host: str
    step_s: float  # from the end of the step before, without evaluation and checkpoints
    span_s: float  # from the collective that opens the step to the end of the last action
    forward_s: float
    backward_s: float
    recompute_s: float
    tp_s: float  # in tp collectives, waiting for the peers included
    wait_s: float  # for transfers, and for the other stages to end the step
    data_s: float
    reduce_s: float
    optimizer_s: float
    # By kind and chunk; with recomputation, without collectives.
    work_s: dict[tuple[ActionKind, int], float]
    sent_bytes: int
    peak_bytes: int
    peak_stash: float
    reserved_bytes: int = 0  # the most that CUDA's allocator held, in use or not; 0 on a CPU
    metrics: dict[str, float] = field(default_factory=dict)  # what its units recorded
    cp_s: float = 0.0  # this and the next: in exchanges, waiting for the peers included
    ep_s: float = 0.0
    experts_s: float = 0.0  # the part of `busy_s` that went into its experts, with recomputation
    # For each of its layers with experts: the rows that each of its own experts got in the step.
    expert_rows: dict[int, tuple[int, ...]] = field(default_factory=dict)
    expert_padding: dict[int, tuple[int, ...]] = field(default_factory=dict)  # among those rows
    core_wait_s: float = 0.0  # how long it was ready to run while others had the host's cores
    load: ReplicaLoad | None = None  # only the first rank of each replica reports it

    @property
    def busy_s(self) -> float:
        return self.forward_s + self.backward_s + self.recompute_s


@dataclass(frozen=True)
class StepRecord:
    """One step of the whole job, as rank 0 logs it."""

    step: int
    loss: float | None  # None where the step had no trained token
    grad_norm: float
    lr: float
    tokens: int  # since the start of training
    skipped: bool  # the loss or gradient was not finite, so nothing was updated
    ranks: tuple[RankStep, ...]
    timeline: Timeline  # of the pipeline that holds rank 0
    skipped_steps: int = 0  # since the start of training
    critical_batch_size: float | None = None
    dealing_gain: float = 0.0  # the share of a step that schedule.balance would save, if it is off
    metrics: dict[str, float] = field(default_factory=dict)  # further values for the row, by name

    @property
    def loads(self) -> list[ReplicaLoad]:
        """Each replica's load, in the order of the replicas."""
        return [rank.load for rank in sorted(self.ranks, key=lambda rank: rank.rank) if rank.load]
