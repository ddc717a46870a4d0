import pytest

from rollmill.pipeline.envs.running_sum import RunningSum
from rollmill.pipeline.envs.smallest_number import SmallestNumber
from rollmill.pipeline.envs.task import Task, TaskKey
from rollmill.pipeline.recipe.section import EnvSettings
from rollmill.pipeline.scoring.verdict import Reply

SMALLEST = SmallestNumber(EnvSettings(name="smallest-number"))
SUMS = RunningSum(EnvSettings(name="running-sum"))


@pytest.mark.parametrize(("env", "listed"), [(SMALLEST, "numbers"), (SUMS, "digits")])
def test_no_held_out_task_is_trained_on_with_any_seed(env, listed):
    def lists(seed, split):
        tasks = (env.task(TaskKey(seed, split, index, 1)) for index in range(400))
        return {tuple(task.metadata[listed]) for task in tasks}

    held_out = lists(0, "eval")
    assert len(held_out) > 50
    assert not held_out & (lists(0, "train") | lists(1, "train"))
    assert {len(own) for own in held_out} == {3}


@pytest.mark.parametrize("env", [SMALLEST, SUMS])
def test_a_worked_answer_is_right_at_every_level(env):
    for level in range(1, env.levels + 1):
        task = env.task(TaskKey(0, "train", 0, level))
        assert env.score(task, Reply(env.demonstration(task, ""))).correct


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("The smallest is 17", 1),
        ("<think>40 or 17?</think>17. Yes, 17.", 1),
        ("The smallest is 40", 0),
        ("17, 40 or 52", 0),
        ("-17", 0),
        ("17.5", 0),
        ("170", 0),
        ("<think>17", 0),
    ],
)
def test_only_the_smallest_number_alone_passes(reply, score):
    assert SMALLEST.score(Task("?", "17"), Reply(reply)).score == score


@pytest.mark.parametrize(
    ("reply", "score", "reward"),
    [
        (Reply("9+3=12\n12+1=13\n13+8=21"), 1, 1),
        (Reply("9 + 3 = 12\r\n\r\n12 + 1 = 13\n13 + 8 = 21\n"), 1, 1),
        (Reply("9+3=12\n12+1=13\n13+8=21", cut_off=True), 0, 0.75),
        (Reply("9+3=12\n12+1=13\n13+8=21\n21+1=22"), 0, 0.75),
        (Reply("9+3=12\n12+1=14\n13+8=21"), 0, 0.25),
        (Reply("21"), 0, 0),
    ],
)
def test_a_sum_needs_every_step_and_is_rewarded_up_to_its_first_mistake(reply, score, reward):
    verdict = SUMS.score(Task("?", metadata={"digits": [9, 3, 1, 8]}), reply)
    assert (verdict.score, verdict.reward) == (score, reward)
