"""What the forward-only pass takes: its plan, its time and its room on the disk."""

from dataclasses import replace

from rich.filesize import decimal

from trainer.config.length import run_length, sequences_left
from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.console import wording
from trainer.data import peeking
from trainer.data.sampling import sample_size
from trainer.errors import InputError
from trainer.models.units import ModelSpec
from trainer.planning.costs.analytic import analytic_profile
from trainer.planning.costs.workload import microbatch
from trainer.planning.forward import ForwardPlan, forward_s, plan_forward
from trainer.planning.hardware import GIB
from trainer.planning.plan import Plan
from trainer.planning.search.explain import count, size
from trainer.planning.steps.sample import sample_of
from trainer.training.reference.scorer import Scorer, fetch_teacher, scorer_of
from trainer.training.reference.store import stored_bytes


def fitting_plan(scorer: Scorer, longest: int) -> ForwardPlan:
    """Plan the pass for documents of up to so many positions, or refuse it."""
    scorer.check_fit(longest)
    plan = plan_forward(scorer.config, scorer.model, longest, scorer.results)
    if not plan.excess_bytes:
        return plan
    mesh = plan.layout.mesh
    needed, budget = (
        size(each[plan.fullest] / GIB) for each in (plan.peaks_bytes, plan.budgets_bytes)
    )
    who = f"loss.teacher={scorer.teacher}" if scorer.teacher else "The reference"
    ways = ["more devices", *(["a smaller teacher"] if scorer.teacher else [])]
    if scorer.config.train.precision == "fp32":
        ways.append("train.precision=bf16")
    raise InputError(
        f"{who} does not fit on the job's {mesh.size} device{'s' * (mesh.size > 1)}. Its "
        f"forward-only pass needs at least {needed} on one, on {mesh} and with documents of up to "
        f"{longest:,} tokens, and the budget is {budget}. Use {', '.join(ways)}, or a lower "
        "data.max_len."
    )


def prepare_teacher(config: Config, model: ModelSpec, trains: bool) -> None:
    """Refuse a teacher that cannot be used, and only then download it."""
    if config.loss.teacher and (scorer := scorer_of(config, model)):
        planned = model if trains else model.frozen()
        sample = sample_of(config, planned, Mesh.of(config.mesh).dp)
        fitting_plan(scorer, sample.bounds.longest_document if sample else config.data.seq_len)
        fetch_teacher(scorer)


def with_pass_billed(config: Config, model: ModelSpec, plan: Plan) -> Plan:
    """Say in the bill what the pass of a new run costs, if the cache has none of its results."""
    if not (plan.steps and (scorer := scorer_of(config, model))):
        return plan
    sizes = plan.steps
    forward = fitting_plan(scorer, sizes.longest_document)
    steps = _sequences(config, model) / plan.layout.global_batch_size
    microbatches = steps * sizes.microbatches * plan.layout.mesh.dp
    each_s = forward_s(scorer.config, scorer.model, forward.layout, sizes.typical)
    total_s = each_s * microbatches / forward.layout.mesh.dp * _slowness(config, model, plan)
    documents = microbatches * sizes.typical.documents
    rows = steps * sizes.trained_tokens if scorer.top else documents
    params = count(sum(param.numel for param in scorer.model.params.values()))
    sentence = (
        f"Before step 1, {scorer.name} ({params} parameters) reads about "
        f"{count(round(steps * sizes.computed_tokens))} tokens once, on {forward.layout.mesh}. "
        f"That takes about {wording.duration(total_s)} and {size(max(forward.peaks_bytes) / GIB)} "
        f"a device, and stores {decimal(stored_bytes(documents, rows, scorer.top))} in the cache."
    )
    return replace(plan, bill=(*plan.bill[:1], sentence, *plan.bill[1:]))


def _sequences(config: Config, model: ModelSpec) -> int:
    """Those that a run reads at least once. Of data that is not at hand, that is one step's."""
    train = config.train
    data = peeking.peek_data(config, model.vocab)
    length = run_length(config, data.epoch_length if data else None)
    read = sequences_left(train, 0, length.steps if length else 1)
    sampled = sample_size(train.eval_batches, train.global_batch_size)
    held_out = sum(min(sampled, s.epoch_length) for s in peeking.peek_held_out(config, model.vocab))
    return min(read, data.epoch_length if data else read) + held_out


def _slowness(config: Config, model: ModelSpec, plan: Plan) -> float:
    """How many times as long the plan's forwards take as the hardware's rates say."""
    assert plan.steps
    batch = microbatch(config, model, plan.layout.mesh, 1).holding(plan.steps.typical)
    rated = analytic_profile(config, model, batch).units
    rated_s = sum(rated[unit.cost_key].forward_s for unit in model.units)
    return sum(cost.forward_s for cost in plan.unit_costs) / rated_s
