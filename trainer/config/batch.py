"""global_batch_size = micro_batch_size × microbatches × dp: any two give the third.

Examples are laid out by their tokens, so for them nothing has to divide.
"""

from dataclasses import replace

from trainer.config.keys import MAX_MICROBATCHES, Values
from trainer.config.schema import Config
from trainer.errors import InputError

DEFAULT_GLOBAL_BATCH = 16
MAX_ACTIONS = 2**20  # in one step of one pipeline; planning holds about 800 bytes for each

_TOTAL = "train.global_batch_size"
_SIZE = "train.micro_batch_size"
_COUNT = "schedule.microbatches"


def outdated_batch_keys(below: Values, given: Values, dp: object, has_examples: bool) -> set[str]:
    """The inherited numbers that give way when a later source sets one of them, or the mesh.

    The global batch decides the mathematics, so it is the last to go.
    """
    keys = (_TOTAL, _SIZE, _COUNT)
    if not any(key in keys or key.startswith("mesh.") for key in given):
        return set()
    kept = {key: given[key] for key in keys if _is_count(given.get(key))}
    left_to_planner = any(key in given and key not in kept for key in (_SIZE, _COUNT))
    for key in keys:
        if key in given or not _is_count(below.get(key)) or (left_to_planner and key != _TOTAL):
            continue
        trial = kept | {key: below[key]}
        share = trial.get(_SIZE, 1) * trial.get(_COUNT, 1) * (dp if _is_count(dp) else 1)
        divides = has_examples or trial.get(_TOTAL, share) % share == 0
        if len(trial) == 1 or (len(trial) == 2 and divides):
            kept = trial
    return set(keys) - set(kept)


def _is_count(value: object) -> bool:
    return isinstance(value, int | float) and value >= 1


def with_default_batch(config: Config) -> Config:
    """Fill in the batch sizes that can be settled before dp is known."""
    train = config.train
    if config.schedule.microbatches is None:
        _check_ramp_ends(config, DEFAULT_GLOBAL_BATCH)
        train = replace(train, global_batch_size=train.global_batch_size or DEFAULT_GLOBAL_BATCH)
    elif train.global_batch_size is None:
        train = replace(train, micro_batch_size=train.micro_batch_size or 1)
    return replace(config, train=train)


def _check_ramp_ends(config: Config, total: int) -> None:
    """Refuse a ramp that rises above `total`, where nobody chose that as the global batch."""
    ramp = config.train.batch_ramp
    top = max((size for _, size in ramp), default=0)
    if config.train.global_batch_size is None and top > total:
        instead = f", in place of {_COUNT}" if config.schedule.microbatches else ""
        raise InputError(
            f"train.batch_ramp rises to {top}, but after step {ramp[-1][0]:,} the global batch "
            f"would be {total}, because {_TOTAL} is not set. Give {_TOTAL}={top} or more{instead}."
        )


def within_action_limit(counts: dict[float, int], stages: int, each: int) -> dict[float, int]:
    """Of the microbatch counts by size, keep those whose schedule is small enough to be built.

    One microbatch takes `each` actions on all stages together. Raises if no count is left.
    """
    most = MAX_ACTIONS // each
    if kept := {size: count for size, count in counts.items() if count <= most}:
        return kept
    count = min(counts.values())
    raise InputError(
        f"{_COUNT}={count} on mesh.pp={stages} makes {count * each:,} actions in a step, and the "
        f"limit is {MAX_ACTIONS:,}. Use {_COUNT}={most} or fewer, with a larger {_SIZE} or mesh.dp."
    )


def resolve_batch(config: Config, dp: int, has_examples: bool = False) -> Config:
    """Settle the global batch, and the microbatches' size and number unless both are open."""
    config = with_default_batch(config)
    size = config.train.micro_batch_size
    count = config.schedule.microbatches
    known = {key: n for key, n in ((_SIZE, size), (_COUNT, count), ("mesh.dp", dp)) if n}
    product = (size or 1) * (count or 1) * dp
    factors = " × ".join(f"{key}={n}" for key, n in known.items())
    total = config.train.global_batch_size or product
    _check_ramp_ends(config, total)
    implied = -(-total // (dp * size)) if size else None
    if size and count and (count != implied if has_examples else total != product):
        raise InputError(
            f"{_TOTAL}={total} is not {factors} = {product}. "
            f"Use {_TOTAL}={product}, or leave one of the three out."
        )
    if total % product and not has_examples:
        raise InputError(
            f"{_TOTAL}={total} is not a multiple of {factors}"
            f"{f' = {product}' if len(known) > 1 else ''}. "
            f"Use {_TOTAL}={-(-total // product) * product}, or factors that divide {total}."
        )
    if size or count:
        size = size or (None if has_examples else total // product)
        count = count or implied
        if count and count > MAX_MICROBATCHES:
            raise InputError(
                f"{_TOTAL}={total} over {factors} makes {count} microbatches, and the limit is "
                f"{MAX_MICROBATCHES}. Raise {_SIZE}."
            )
    return replace(
        config,
        train=replace(config.train, global_batch_size=total, micro_batch_size=size),
        schedule=replace(config.schedule, microbatches=count),
    )
