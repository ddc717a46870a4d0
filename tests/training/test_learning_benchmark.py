"""benchmarks/learning on a tiny model, with its jobs in this process."""

import importlib
import time
from types import SimpleNamespace

import polars as pl
import pytest

from rollmill import Task
from rollmill.pipeline.envs.guess_number import GuessNumber
from rollmill.pipeline.envs.task import TaskKey
from support.paths import ROOT
from support.rounds import RECIPE
from support.tiny_models import largest_logprob_gap, load_plain

TABLE = """
letters:
  recipe: {recipe}
  set: {{policy.model: {model}, evaluation: {{tasks: 40, temperature: 0}}, groups: 6, rounds: 4}}
  against: [trl]
  arms:
    stale: {{set: {{max_staleness: 2}}}}
    trl:
      set: {{rounds: 7}}
      trl: {{learning_rate: 5e-3, lr_scheduler_type: constant, per_device_train_batch_size: 24}}
    again: {{train_on: stale, start_from: last}}
    distilled: {{teacher: trl, set: {{rounds: 1, sampling.group_size: 2}}}}
"""


@pytest.fixture
def learning(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    names = ("__main__", "arms", "curves", "held_out", "jobs")
    modules = {n.strip("_"): importlib.import_module(f"benchmarks.learning.{n}") for n in names}
    return SimpleNamespace(**modules)


def test_both_trainers_are_measured_alike_and_only_once(
    learning, counter, tmp_path, monkeypatch, capsys
):
    ran, out = [], tmp_path / "out/letters"

    def in_this_process(job):
        ran.append(job.arm_name)
        learning.jobs.run_job(job, time.time())

    def command(*more):
        return learning.main.main([str(out.parent), "--table", str(table), *more, "--seeds", "1"])

    monkeypatch.setattr(learning.jobs, "in_new_process", in_this_process)
    (recipe := tmp_path / "recipe.yaml").write_text(RECIPE)
    (table := tmp_path / "arms.yaml").write_text(TABLE.format(recipe=recipe, model=counter))
    assert command() == 0
    curves = (learning.curves.read_curve(out / arm / "seed-1.json") for arm in ran)
    stale, trl, again, distilled = curves

    assert [point.rollouts for point in trl.points] == [48 * number for number in range(8)]
    assert [point.rollouts for point in stale.points] == [0, 144, 192, 192, 192]
    assert (trl.points[-1].updates, stale.figures["highest_staleness"]) == (7, 2)
    assert len(list(out.glob("stale/*/run/rollouts/*/*.parquet"))) == 4  # or the batches vary
    assert [point.round for point in trl.evaluated] == [0, 7]
    assert trl.points[0].accuracy < 0.6 and trl.points[-1].accuracy > 0.85
    taught = pl.read_parquet(out / "distilled/seed-1/run/rollouts/*/*.parquet")
    taught = taught.with_columns(logprobs="teacher_logprobs").to_dicts()
    teacher = load_plain(counter, out / "trl/seed-1" / trl.points[-1].policy)
    assert largest_logprob_gap(teacher, taught) < 1e-3
    assert (distilled.points[-1].rollouts, distilled.points[-1].updates) == (12, 1)
    assert again.points[-1].rollouts == 192
    assert again.points[-1].seconds.wall > stale.points[-1].seconds.wall
    assert len(list(out.glob(".start/*.json"))) == 1
    assert f"| trl | 1 | 50.0% (always 0) | {trl.points[0].accuracy:.1%}" in capsys.readouterr().out
    assert str(tmp_path) not in (out / "curves.svg").read_text()

    table.write_text(table.read_text().replace("5e-3", "6e-3"))
    assert command() == 1
    assert "{'learning_rate': 0.005" in capsys.readouterr().err
    assert command("letters/stale", "--set", "sampling.prefill=x") == 2
    assert ran == ["stale", "trl", "again", "distilled"]


def test_the_baseline_is_the_best_policy_that_solves_nothing(learning):
    def best(env, tasks):
        rates = [
            (sum(own) / len(own), n) for n, own in learning.held_out.blind_policies(env, tasks)
        ]
        return max(rates)

    game = GuessNumber(GuessNumber.Settings(name="guess-number"))
    games = [game.task(TaskKey(1, "eval", index)) for index in range(70)]
    assert best(game, games) == (3 / 7, "3 fixed guesses a list")
    lists = {"7, 3, 9": 3, "8, 6, 2, 5": 2, "4, 6": 4, "1, 5, 7": 1}
    tasks = [Task(f"Which is the smallest of {text}?", answer) for text, answer in lists.items()]
    assert best(None, tasks) == (3 / 4, "number 2 from the right")


def test_every_arm_of_the_table_is_a_valid_recipe(learning, tmp_path):
    table = learning.arms.read_table(learning.arms.TABLE)
    jobs = learning.arms.jobs_for(table, tmp_path, list(table), [7], {})
    assert {job.recipe(job.arm.set).seed for job in jobs} == {7}
