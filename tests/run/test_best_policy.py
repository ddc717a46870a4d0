"""A run keeps and names the policy with the best held-out score, whatever happens to it later."""

import json
import shutil
from pathlib import Path

import pytest

from rollmill.flows.evaluation_summaries import best_policy_text
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.run import trends
from rollmill.pipeline.store.policies import find_policy
from support.scripted_run import ScriptedRun

# Of every 10 held-out tasks, by policy.
RIGHT = [5, 6, 9, 7, 8]
FIELDS = {"groups": 2, "evaluation.tasks": 10, "evaluation.every": 1, "train.keep_policies": 1}


@pytest.fixture(scope="module")
def three_rounds(tmp_path_factory, tiny_model):
    scripted, folder = (
        ScriptedRun(tiny_model(), RIGHT, FIELDS),
        tmp_path_factory.mktemp("best") / "run",
    )
    yield scripted, folder, scripted.run(folder, rounds=3)
    scripted.server.stop()


@pytest.fixture
def copied(cli, three_rounds):
    return Path(shutil.copytree(three_rounds[1], "my run")).absolute()


def with_weights(run):
    return sorted(int(path.parent.name) for path in run.glob("policies/*/*.safetensors"))


def test_the_best_is_kept_and_named_with_its_caveat(cli, three_rounds, copied):
    best = three_rounds[2].best
    assert (best.version, best.score, best.evaluated, best.start_score) == (2, 0.9, 3, 0.5)
    assert with_weights(copied) == [2, 3] and not any(map(Path.is_symlink, copied.rglob("*")))
    text = best_policy_text(best, 3, "run")
    assert "is 2, with 90.0%" in text and "run:best" in text and "optimistic" in text
    cli("report", "my run", "--groups", 0, "--out", "report.html")
    assert "90% on 10 held-out tasks. The best of 3" in Path("report.html").read_text()


def test_each_command_takes_it(cli, three_rounds, copied):
    scripted, source, result = three_rounds
    assert "policies/0002" in cli("merge", "my run:best", "--out", "merged").out
    cli("publish", "my run:best", "me/best", "--dry-run", "published")
    assert json.loads(Path("published/policy.json").read_text())["version"] == 2
    server = ["--engine", "vllm", "--base-url", scripted.server.url, "--set", "evaluation.tasks=2"]
    command = ["evaluate", source.with_name("recipe.yaml"), *server, "--out", "measured", "--json"]
    figures = cli(*command, "--policy", "my run:best", "--against", "my run/:best").json()
    assert figures["policy_id"] == figures["opponent_policy_id"] == result.best.policy_id
    stored = json.loads(Path("measured/run.json").read_text())
    assert stored["recipe"]["policy"]["adapter"] == f"{copied}:best"


def test_on_other_tasks_the_best_so_far_is_measured_again_and_old_scores_do_not_count(
    three_rounds, copied
):
    scripted, _, before = three_rounds
    # The first 8 tasks, which policies 2 and 4 both get right: the newer wins a tie.
    result = scripted.run(copied, rounds=4, **{"evaluation.tasks": 8})
    assert [(m.result.version, m.result.overall.accuracy) for m in result.milestones] == [
        (2, 1),
        (4, 1),
    ]
    assert (result.best.version, result.best.evaluated, result.best.start_score) == (4, 2, None)
    assert result.best.eval_set != before.best.eval_set and with_weights(copied) == [4]


def test_a_best_that_is_gone_is_refused_until_the_same_command_chooses_again(three_rounds, copied):
    (copied / "policies/0002/adapter_model.safetensors").unlink()
    with pytest.raises(InputError, match="no best policy: repeat its command"):
        find_policy("my run:best")
    with pytest.raises(InputError, match="goes after a run folder"):
        find_policy("my run/policies/0003:best")
    three_rounds[0].run(copied, rounds=3)
    assert find_policy("my run:best") == copied / "policies/0003"


def test_the_policy_before_a_fall_competes_though_no_evaluation_was_due(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(trends, "lost_peak", lambda history, rounds: 1)
    scripted = ScriptedRun(tiny_model(), [5, 9, 6], {"groups": 2, "evaluation.tasks": 10})
    try:
        result = scripted.run(tmp_path / "run", rounds=2, max_staleness=1)
    finally:
        scripted.server.stop()
    assert [m.result.overall.accuracy for m in result.milestones] == [0.5, 0.9, 0.6]
    assert (result.best.version, result.best.policy_id) == (
        1,
        result.milestones[1].result.policy_id,
    )
