"""Which round a finished group joins, under random orders of starts, ends and trainings."""

import random
from collections import defaultdict

import pytest

from rollmill.pipeline.run.booking import Booking
from rollmill.pipeline.run.position import Counts


def booking_of(rounds, limit, keep=None):
    booking = Booking(defaultdict(Counts), lambda: limit, keep)
    for number in range(rounds):
        booking.open(number)
    return booking


def finish(booking, deadline, *, answered=True, kept=True):
    number = booking.round_for(deadline)
    booking.finish(deadline, number, answered=answered, kept=kept)
    return number


@pytest.mark.parametrize("keep", [None, 1, 3])
@pytest.mark.parametrize("ahead", [0, 1, 3])
def test_every_round_is_full_and_no_group_is_late_or_left_over(ahead, keep):
    for seed in range(60):
        rng, rounds = random.Random(seed), 7
        limit, share, tasks = rng.randint(3, 9), rng.random(), rng.choice([15, 10**6])
        booking, flying, closed, trained = booking_of(ahead + 1, limit, keep), [], [], 0
        while trained < rounds:
            steps = ["start"] * 3 * (tasks > 0 and booking.needs_group())
            steps += ["finish"] * 2 * bool(flying) + ["train"] * (trained < len(closed))
            assert steps, "stuck"
            match rng.choice(steps):
                case "start":
                    tasks -= 1
                    booking.start(deadline := booking.rounds[-1])
                    flying.append(deadline)
                    assert booking.rounds[0] <= booking.likely_round(deadline) <= trained + ahead
                case "finish":  # the oldest are the slowest
                    deadline = flying.pop(max(rng.choices(range(len(flying)), k=2)))
                    answered = rng.random() < 0.9
                    kept = answered and rng.random() < share
                    number = finish(booking, deadline, answered=answered, kept=kept)
                    assert len(closed) <= number <= deadline
                case "train":
                    if (trained := trained + 1) + ahead < rounds:
                        booking.open(trained + ahead)
            for number in booking.close_complete(has_more_tasks=tasks > 0):
                closed.append(number)
                groups, kept = booking.counts[number]
                assert groups == limit or (keep and kept >= keep) or not (tasks or flying)
        assert closed == list(range(rounds)) and not flying
        assert max(own.answered for own in booking.counts.values()) <= limit


def test_a_round_waits_for_a_long_group_only_at_its_deadline():
    booking = booking_of(2, limit=2)
    for _ in range(4):
        booking.start(1)
    assert not booking.needs_group()
    assert [finish(booking, 1), finish(booking, 1)] == [0, 0]
    assert booking.close_complete(has_more_tasks=True) == [0]
    booking.open(2)
    booking.start(2)
    booking.start(2)
    assert [finish(booking, 1), finish(booking, 2), finish(booking, 2)] == [1, 2, 2]
    assert booking.close_complete(has_more_tasks=True) == []
    assert finish(booking, 1) == 1
    assert booking.close_complete(has_more_tasks=True) == [1, 2]


def test_groups_that_keep_did_not_need_go_to_the_next_round():
    booking = booking_of(2, limit=100, keep=2)
    booking.start(1)
    finish(booking, 1, kept=False)
    assert (booking.places(0), booking.places(1)) == (4, 2)
    for _ in range(6):
        booking.start(1)
    assert [finish(booking, 1), finish(booking, 1)] == [0, 0]
    assert booking.close_complete(has_more_tasks=True) == [0] and booking.in_flight == 4
