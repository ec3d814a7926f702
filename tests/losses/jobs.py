"""Records for each loss. They are read as bytes, and written into the working folder."""

import random

from tests.reference.jobs import COMMON as COMMON
from tests.reference.jobs import TINY as TINY
from tests.reference.jobs import settled as settled
from tests.reference.jobs import words, write

OWN = "loss._target_=tests.losses.own"


def pairs(name="pairs.jsonl", count=16):
    """Prompts share their start, and so do a pair's answers."""
    rng = random.Random(name)
    records = [
        {
            "prompt": f"In the old harbour {words(rng, 12)}:",
            "chosen": f"Aye, {words(rng, 9)}",
            "rejected": f"Aye {words(rng, 9).upper()}",
            "trust": rng.random(),
        }
        for _ in range(count)
    ]
    return write(name, records)


def rollouts(name="rollouts.jsonl", count=16, logprobs=True, rewards=None):
    """Groups of one to four. Some have equal rewards, or a rollout whose advantage is 0."""
    rng = random.Random(name)
    kinds = rewards or [[0, 1, 2], [1, 0, 0, 1], [1, 1], [3, 1], [5], [0, 2, 1]]
    records = []
    for group in range(count):
        prompt = list(f"In the old harbour {words(rng, 12)}:".encode())
        for reward in kinds[group % len(kinds)]:
            answer = list(f"Aye {words(rng, 9)}".encode())
            record = {"input_ids": prompt + answer, "reward": reward, "group": group}
            record |= {"completion_mask": [0] * len(prompt) + [1] * len(answer)}
            record |= {"trust": rng.random()}
            if logprobs and group % 4:  # they lie around those of a model that knows nothing
                record["logprobs"] = [rng.uniform(-6.2, -5) for _ in answer]
            records.append(record)
    return write(name, records)
