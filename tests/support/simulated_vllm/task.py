"""An environment for the simulated model's replies. Give this file as `env.name`."""

import random

from rollmill import Environment, Task, Verdict

MIXED_SHARE = 0.6


class Chance(Environment):
    """Most tasks are passed by half of the replies, and the rest by all or none.

    A reply's length has no part in it, so a filter that keeps shorter replies shows.
    """

    def task(self, key):
        rng = random.Random(f"{key.seed} {key.split} {key.index}")
        chance = 0.5 if rng.random() < MIXED_SHARE else rng.randrange(2)
        text = "".join(rng.choices("ABCDEFGH ", k=rng.randint(100, 300)))
        return Task([{"role": "user", "content": f"Task {key.index}: {text}."}], answer=str(chance))

    def score(self, task, reply):
        passes = random.Random(reply.text[-32:]).random() < float(task.answer)
        return Verdict(float(passes), correct=passes)
