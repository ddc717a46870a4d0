import asyncio
import json
import shutil
import signal
from pathlib import Path

import pytest

from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.views import connect
from support.runs import SHORT, groups_of, read, snapshot, start, wait_until
from support.scripted_server import counts_with


def content(run):
    rows = read(run)
    return sorted((r["task_index"], r["sample_index"], r["level"], r["completion"]) for r in rows)


def stored_rows(run):
    return connect(RunFolder(Path(run))).sql("SELECT count(*) FROM rollouts").fetchall()[0][0]


def hang_after(server, requests):
    async def hang(request, body):
        # Every seventh too, so that the stored groups have gaps between them.
        if len(server.bodies) > requests or len(server.bodies) % 7 == 0:
            await asyncio.sleep(200)

    server.intercept = hang


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_stopped_run_ends_with_every_group_once_and_pays_for_none_twice(
    cli, on_server, server, stop
):
    command = ["generate", *on_server, "--groups", 50, "--set", "policy.concurrency=8"]
    hang_after(server, 21)
    process = start(*command, "--out", "run")
    wait_until(lambda: stored_rows("run") == 18 * 16)
    assert "Another rollmill" in cli(*command, "--out", "run", code=2).message
    process.send_signal(stop)
    errors = process.communicate(timeout=60)[1]
    if stop != signal.SIGKILL:
        assert process.returncode == 1 and "Traceback" not in errors and "To resume" in errors
        assert len(read("run")) == 18 * 16

    server.intercept = None
    cli(*command, "--out", "run")
    assert server.answered == 50 * 16
    cli(*command, "--out", "unbroken")
    assert content("run") == content("unbroken")
    assert len({row["rollout_id"] for row in read("run") + read("unbroken")}) == 2 * 50 * 16


def test_answers_of_an_unfinished_group_are_not_paid_for_again(cli, on_server, server):
    command = ["generate", *on_server, "--groups", 1, "--out", "run"]
    server.most_choices = 5
    hang_after(server, 2)
    process = start(*command)
    wait_until(lambda: any(b'-9"' in f.read_bytes() for f in Path("run").glob("journal/*")))
    process.kill()
    process.communicate()
    server.intercept = None
    cli(*command)
    assert len(read("run")) == server.answered == 16


def test_the_ladder_resumes_in_the_middle_of_its_window(cli, on_server, server):
    server.reply = counts_with(1)
    command = ["generate", *on_server, "--set", "curriculum.window=10", "--group-size", 2]
    for groups in (4, 10, 13, 19, 21):
        cli(*command, "--groups", groups, "--out", "run", "--set", "policy.concurrency=1")
    ladder = [group[0]["ladder_level"] for group in groups_of(read("run"))]
    assert ladder == [3] * 9 + [4] * 10 + [5] * 2


def test_omitted_flags_keep_their_values_in_a_moved_folder_and_changes_are_logged(cli, on_server):
    cli("generate", *on_server, "--groups", 2, "--group-size", 3, "--seed", 5, "--out", "run")
    shutil.move("run", "moved")
    result = cli("generate", "letter-counting", "--groups", 4, "--out", "moved")
    assert "groups changes from 2 to 4" in result.err
    assert [len(group) for group in groups_of(read("moved"))] == [3] * 4
    [change] = json.loads(Path("moved/run.json").read_text())["changes"]
    assert (change["field"], change["from"], change["to"]) == ("groups", 2, 4)


def test_a_finished_run_is_left_as_it_is(cli, on_server, server):
    command = ["generate", *on_server, "--groups", 2, "--out", "run"]
    first, before = cli(*command), snapshot("run")
    server.stop()
    assert cli(*command).out == first.out
    assert snapshot("run") == before


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (["--seed", 1], "seed is 0, not 1"),
        (["--group-size", 4], "sampling.group_size"),
        (["--model", "other"], "policy.model"),
        (["--set", "filter.max_pass_rate=0.9"], "filter.max_pass_rate"),
        (["--set", "env.thinking=optional"], "env.thinking"),
        (["--set", "policy.extra_body.stop=x"], "policy.extra_body"),
    ],
)
def test_what_decides_the_data_is_frozen(cli, on_server, change, named):
    command = ["generate", *on_server, "--groups", 1, "--out", "run"]
    cli(*command)
    before = snapshot("run")
    assert named in cli(*command, *change, code=2).message
    assert snapshot("run") == before


def test_a_model_folder_is_compared_by_content(cli, counter, tiny_model):
    shutil.copytree(counter, "model")
    cli("generate", *SHORT, "--model", "model", "--groups", 1, "--out", "run")
    shutil.move("model", "moved")
    cli("generate", *SHORT, "--model", "moved", "--groups", 2, "--out", "run")
    shutil.copy(tiny_model() / "model.safetensors", "moved")
    result = cli("generate", *SHORT, "--groups", 3, "--out", "run", code=2)
    assert "another model" in result.message


def test_raising_groups_keeps_the_recipes_keep(cli, on_server):
    Path("few.yaml").write_text("extends: letter-counting\nkeep: 5\ngroups: 3\n")
    cli("generate", "few.yaml", *on_server[1:], "--out", "run", code=3)
    cli("generate", "few.yaml", "--groups", 100, "--out", "run")
    assert 5 <= len(groups_of(read("run"))) < 12
