import math

import pytest

from trainer.training.health import Health

SOUND, BAD_BATCH, NAN = (5.0, 1.0), (5.0, math.inf), (math.nan, math.nan)
EXPLODED, DEAD = (4e6, 9e3), (math.log(256), 0.0)


@pytest.mark.parametrize(
    ("steps", "sound_step", "diverged"),
    [
        ([SOUND, SOUND, SOUND], 2, False),
        ([SOUND, SOUND, BAD_BATCH], 1, False),
        ([SOUND, SOUND, NAN], 1, True),
        ([SOUND, NAN, SOUND], 2, False),
        ([SOUND, SOUND, EXPLODED, EXPLODED], 1, True),
        ([SOUND, SOUND, DEAD, DEAD, NAN], 1, True),
        ([SOUND, SOUND, BAD_BATCH, BAD_BATCH, BAD_BATCH], 1, True),
        ([(0.1, 1.0), (3.0, 1.0)], 1, False),  # a hard batch for a pretrained model
        ([(900.0, 1.0), (1200.0, 1.0)], 1, False),  # a custom loss of another scale
    ],
)
def test_the_last_sound_step(steps, sound_step, diverged):
    health = Health(vocab=256, sound_step=-1)
    for step, (loss, norm) in enumerate(steps, 1):
        health.observe(step, loss, norm)
    assert (health.sound_step, health.diverged) == (sound_step, diverged)
