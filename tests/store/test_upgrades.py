"""Runs that commit c98489f wrote against the scripted server. Never make them again.

splits    generate splits.yaml --groups 2
amounts   generate amounts.yaml --small --group-size 2

replies.json is what that commit sampled for splits.yaml with --groups 30.
"""

import json
import shutil
from pathlib import Path

import pytest

from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.run_settings import Invocation, resolve
from support.paths import FIXTURES
from support.runs import groups_of, read


@pytest.fixture
def resume(cli, server):
    shutil.copytree(FIXTURES / "first-release", ".", dirs_exist_ok=True)
    server.reply = lambda _, rng: f"<answer>{rng.randrange(10**6)}</answer>"

    def resume(run, *flags, **options):
        command = ["generate", f"{run}.yaml", "--base-url", server.url, "--out", run]
        return cli(*command, *flags, **options)

    return resume


def test_it_goes_on_with_the_tasks_and_replies_of_its_release(resume, server):
    resume("splits", "--groups", 5)
    resume("splits", "--groups", 30)  # now from the upgraded run.json
    groups = groups_of(read("splits"))
    replies = {group[0]["task_id"]: [row["completion"] for row in group] for group in groups}
    assert replies == json.loads(Path("replies.json").read_text())
    assert {(body["temperature"], body["top_p"]) for body in server.bodies} == {(1, 1)}


def test_the_upgrade_is_not_recorded_as_a_change(resume):
    resume("splits", "--groups", 3)
    changes = json.loads(Path("splits/run.json").read_text())["changes"]
    assert {change["field"] for change in changes} == {
        "groups",
        "policy.base_url",
        "env.tasks.path",
    }


@pytest.mark.parametrize(
    ("old", "new", "refusal"),
    [
        ("group_size: 2", "group_size: 2, temperature: 0.7", "temperature is 1.0, not 0.7"),
        ("tasks: sums", "tasks: {path: sums, split: train}", "split is 'all', not 'train'"),
    ],
)
def test_a_change_to_its_recipe_is_refused_and_not_overridden(resume, old, new, refusal):
    resume("splits")
    Path("splits.yaml").write_text(Path("splits.yaml").read_text().replace(old, new))
    assert refusal in resume("splits", code=2).message


def test_a_null_split_still_means_all(resume):
    recipe = Path("splits.yaml")
    recipe.write_text(recipe.read_text().replace("tasks: sums", "tasks: {path: sums, split: null}"))
    for groups in (3, 4):
        resume("splits", "--groups", groups)
    assert len(groups_of(read("splits"))) == 4


def test_a_built_in_recipes_amount_still_limits_it_until_a_flag_lifts_it(resume, server):
    resume("amounts")
    resume("amounts")
    assert not server.bodies and len(groups_of(read("amounts"))) == 48
    resume("amounts", "--set", "groups=null")
    assert len(groups_of(read("amounts"))) == 56


def test_the_clip_range_of_a_run_from_before_train_loss_does_not_reach_another_loss():
    parent = RunFolder(FIXTURES / "format-1/run")
    invocation = Invocation("train", fields={"train.loss": "gspo"}, parents=(parent,))
    assert resolve(invocation, None)[1].train.loss_options == (3e-4, 4e-4, "sequence")


@pytest.mark.parametrize("flags", [{}, {"train.clip_low": 0.2}])
def test_a_training_from_before_train_loss_resumes(flags):
    stored = RunFolder(FIXTURES / "format-1/run").description()
    stored |= {"command": "train", "flags": {"small": False, "fields": flags}}
    train = resolve(Invocation("train", "any"), stored)[1].train
    assert (train.loss, *train.loss_options) == ("ppo", 0.2, 0.2, "token")
