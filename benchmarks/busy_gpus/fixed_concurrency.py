"""The best that a client can do with a fixed number of whole replies in flight, one a request."""

import itertools
from functools import cache

import numpy as np

from support.simulated_vllm.scheduler import Scheduler, Sequence


def tokens_per_second(card, replies, concurrency, first, last):
    """Between these two counts of generated tokens. The client takes no time."""
    scheduler, marks, numbers = Scheduler(card), [], itertools.count(1)

    def send():
        number = next(numbers)
        task, prompt_length, length = replies[(number - 1) % len(replies)]
        tokens = np.repeat([task % 2**31, number], [prompt_length, length])
        scheduler.add(Sequence(tokens, prompt_length))

    for _ in range(concurrency):
        send()
    for count in (first, last):
        while scheduler.counters.generated < count:
            for _ in scheduler.run_until(min(scheduler.next_event(), scheduler.now + 1)):
                send()
        marks.append((scheduler.counters.generated, scheduler.now))
    tokens, seconds = np.subtract(marks[1], marks[0])
    return tokens / seconds


def best(card, replies, first, last):
    """Its tokens a second and its concurrency, from a grid and then a finer one."""
    rate = cache(lambda concurrency: tokens_per_second(card, replies, concurrency, first, last))
    coarse = max(np.geomspace(8, card.max_num_seqs, 15).round().astype(int).tolist(), key=rate)
    finer = np.geomspace(coarse / 1.3, coarse * 1.3, 11).round().astype(int).tolist()
    return max((rate(concurrency), concurrency) for concurrency in finer)
