"""Seeded damage for the property tests of the readers."""

import random


def mutations(sound, seed, count):
    """Copies of `sound` that are cut short or have one byte changed, often to a telling one."""
    draw = random.Random(seed)
    for n in range(count):
        place = draw.randrange(len(sound))
        byte = draw.choice(b'"{}[],:./-e09\n\0') if n % 2 else draw.randrange(256)
        yield sound[:place] + (b"" if n % 5 == 0 else bytes([byte]) + sound[place + 1 :])
