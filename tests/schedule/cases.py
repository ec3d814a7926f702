"""Random schedules and costs."""

from hypothesis import settings
from hypothesis import strategies as st

from trainer.schedule.actions import NO_LEAD, ChunkCost, Lead
from trainer.schedule.registry import KINDS, NAMES, build


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


@st.composite
def costed(draw, names=NAMES, stages=16, microbatches=64, leads=False):
    """A schedule, built for its chunk costs and transfer delays. Any time may be zero."""
    name = draw(st.sampled_from(names))
    p, m = draw(st.integers(1, stages)), draw(st.integers(1, microbatches))
    v = KINDS[name].chunks or draw(st.integers(1, 4))
    random = draw(st.randoms(use_true_random=True))

    def time():
        return random.choice([0.0, 1.0, random.uniform(0.5, 2), random.uniform(0, 10)])

    if draw(st.booleans()):
        costs = [ChunkCost(time(), time(), time()) for _ in range(p * v)]
    else:
        costs = [ChunkCost(time(), time(), time())] * (p * v)
    scale = draw(st.sampled_from([0.0, 0.1, 3.0]))
    delays = [scale * time() for _ in range(p * v - 1)]
    lead = NO_LEAD
    if leads:
        links = [random.choice([0, 0, 1, 2, 5]) for _ in delays] if draw(st.booleans()) else []
        lead = Lead(draw(st.integers(0, 7)), tuple(links))
    return build(name, p, m, v, costs, delays, lead), costs, delays


def forest(random, microbatches, open_trunks):
    """Random parents in pre-order, which often reach the bound."""
    parents, path = [], []
    for microbatch in range(microbatches):
        depth = min(open_trunks, random.choice([len(path), random.randint(0, len(path))]))
        del path[depth:]
        parents.append(path[-1] if path else -1)
        path.append(microbatch)
    return tuple(parents)
