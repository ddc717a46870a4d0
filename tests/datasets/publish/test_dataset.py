import hashlib
import json
import shlex
from itertools import count
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from huggingface_hub import DatasetCard
from markdown_it import MarkdownIt

from rollmill.pipeline.datasets.publish.columns import ROLLOUTS
from rollmill.schemas.tables import SCHEMAS
from support.published import alter, alter_json, files_of, load, places_of
from support.runs import SHORT, read, snapshot
from support.training import steps_of


def publish(cli, run, *flags, out="out", code=0):
    return cli("publish", run, "me/data", "--dry-run", out, *flags, code=code)


def card(folder="out"):
    return Path(folder, "README.md").read_text()


def test_datasets_and_rollmill_read_the_same_folder(cli, counter):
    cli("generate", *SHORT, "--model", counter, "--groups", 8, "--out", "run")
    before, rows = snapshot("run"), read("run")
    publish(cli, "run")
    assert snapshot("run") == before
    assert read("out") == [row | {"model": counter.name} for row in rows]
    loaded = {config: load("out", config) for config in ("rollouts", "sft", "dpo")}
    assert all(list(splits) == ["train"] for splits in loaded.values())
    assert list(loaded["rollouts"]["train"]["logprobs"]) == [row["logprobs"] for row in rows]
    right = {row["completion"] for row in rows if row["correct"]}
    assert {row["messages"][-1]["content"] for row in loaded["sft"]["train"]} == right
    assert {row["chosen"][0]["content"] for row in loaded["dpo"]["train"]} <= right

    assert cli("query", "out", "pass_rate").out == cli("query", "run", "pass_rate").out
    cli("train", "run", "--out", "first")
    cli("train", "out", "--model", counter, "--out", "second")
    assert steps_of("second")[0]["loss"] == pytest.approx(steps_of("first")[0]["loss"])
    assert not places_of([counter.parent, Path.cwd()], "out")


def test_shards_hold_whole_groups_and_are_in_the_manifest(cli, run, on_server):
    for groups in (16, 20):
        cli("generate", *on_server, "--groups", groups, "--out", run)
    publish(cli, run, out="one")
    assert len(list(Path("one/rollouts").rglob("*.parquet"))) == 1
    publish(cli, run, "--shard-mb", 0.001)
    shards = sorted(Path("out/rollouts").glob("round-0000/*.parquet"))
    groups = [set(pq.read_table(file)["group_id"].to_pylist()) for file in shards]
    assert [len(own) for own in groups] == [12, 4, 4] and len(set().union(*groups)) == 20
    assert all(pq.read_schema(file) == SCHEMAS["rollouts"] for file in shards)
    manifest, files = json.loads(Path("out/manifest.json").read_text()), files_of("out")
    del files["manifest.json"]
    listed = {name: own["sha256"] for part in manifest.values() for name, own in part.items()}
    assert listed == {name: hashlib.sha256(own).hexdigest() for name, own in files.items()}

    Path("out/notes.txt").write_text("mine")
    publish(cli, run)
    assert files_of("out") == files_of("one") | {"notes.txt": b"mine"}


def test_a_config_without_rows_is_left_out_and_explained(cli, on_server, server):
    server.reply = lambda prompt, rng: "no idea"
    cli("generate", *on_server, "--groups", 2, "--out", "run")
    assert "no dpo config" in publish(cli, "run").out and "no `sft` config" in card()
    assert [own["config_name"] for own in DatasetCard(card()).data["configs"]] == ["rollouts"]
    assert len(load("out", None)["train"]) == len(read("run"))


def test_removed_rows_and_their_tasks_stay_behind_unless_asked_for(cli, run):
    rows = read(run)
    gone, lone = rows[0], rows[-1]
    text = json.loads(gone["metadata"])["text"]

    def remove(row):
        if row["group_id"] == gone["group_id"] or row["rollout_id"] == lone["rollout_id"]:
            return {"removed": True, "kept": False, "drop_reason": "sql", "completion": "UNWANTED"}
        return None

    alter(run, "rollouts", remove)
    assert "Left out the 5 rows" in publish(cli, run).out and "not published" in card()
    assert len(read("out")) == 43 and len(read("out", "tasks")) == 11
    assert not places_of(["UNWANTED", f"Text: {text}\\n", gone["task_hash"]], "out")
    publish(cli, run, "--include-removed")
    assert len(read("out")) == 48 and len(read("out", "tasks")) == 12
    assert {name.partition("/")[0] for _, name in places_of(["UNWANTED"], "out")} == {"rollouts"}

    alter(run, "rollouts", lambda row: {"removed": True})
    assert "removed all 48 rows" in publish(cli, run, out="none", code=2).message
    assert not Path("none").exists() and not list(Path().glob(".rollmill*"))


def test_rows_that_are_only_journalled_are_published_too(cli, on_server, monkeypatch):
    monkeypatch.setattr("rollmill.pipeline.store.sealer.SegmentSealer.finish", lambda *_: None)
    cli("generate", *on_server, "--groups", 3, "--group-size", 4, "--out", "run")
    assert not read("run")
    assert "running or was killed" in publish(cli, "run").err
    assert len(read("out")) == 12 and len(read("out", "tasks")) == 3


def test_the_card_s_command_makes_the_run_again(cli, run, server, monkeypatch):
    publish(cli, run, "--license", "mit")
    stated = DatasetCard(card()).data
    assert stated.license == "mit" and stated.size_categories == ["n<1K"]
    assert "model-labelled" not in card() and "MIT (the package's)" in card()
    assert set(", ".join(ROLLOUTS).split(", ")) <= set(SCHEMAS["rollouts"].names)
    assert all(name in card() for name in SCHEMAS["rollouts"].names)
    [command] = [line for line in card().splitlines() if line.startswith("rollmill generate")]
    first = read(run)
    monkeypatch.chdir("out")
    cli(*[server.url if word == "URL" else word for word in shlex.split(command)[1:]])
    assert sorted(r["prompt_hash"] for r in read("run")) == sorted(r["prompt_hash"] for r in first)


def test_the_card_names_a_column_that_has_no_description(cli, run, monkeypatch):
    monkeypatch.delitem(ROLLOUTS, "inclusion_probability")
    publish(cli, run)
    assert "| inclusion_probability |  |" in card()


def test_the_card_s_command_repeats_the_seed_and_a_second_pass(cli, server, monkeypatch):
    monkeypatch.setattr("rollmill.pipeline.store.run_settings.draw_seed", count(7).__next__)
    server.reply = lambda prompt, rng: rf"\boxed{{{rng.randrange(1000)}}}"
    Path("sums.jsonl").write_text('{"problem": "1+1?", "answer": "2"}')
    policy = ["--engine", "openai", "--model", "scripted", "--base-url", server.url]
    cli("generate", "math", "--tasks", "sums.jsonl", *policy, "--groups", 2, "--out", "run")
    publish(cli, "run")
    [command] = [line for line in card().splitlines() if line.startswith("rollmill generate")]
    first = sorted(row["completion"] for row in read("run"))
    Path("sums.jsonl").rename("out/sums.jsonl")
    monkeypatch.chdir("out")
    cli(*shlex.split(command.replace("URL", server.url))[1:])
    assert sorted(row["completion"] for row in read("run")) == first


def test_licences_come_from_the_sources_own_cards(cli, run, hub):
    commit = hub.create(
        "org/model", {"README.md": b"---\nlicense: gemma\n---\n"}, kind="model"
    ).head
    hub.create("org/tasks", {"README.md": b"---\nlicense: [cc-by-4.0]\n---\n"})
    hub.create("org/judge", {"README.md": b"---\nlicense: mit\n---\n"}, kind="model")

    def change(description):
        recipe, description["model_revision"] = description["recipe"], commit
        recipe["policy"] |= {"engine": "vllm", "model": "org/model"}
        recipe["env"]["tasks"] = {"path": "hf://datasets/org/tasks"}
        recipe["evaluation"]["file"] = {"path": "org/missing"}
        recipe["judge"] = {"engine": "openai", "model": "org/judge"}

    alter_json("run/run.json", change)
    assert "no licence for: org/judge; org/missing" in publish(cli, run).out
    assert f"| model | org/model | {commit} | gemma |" in card()
    assert "| tasks | org/tasks |  | cc-by-4.0 |" in card()
    assert "| judge | org/judge |  | not known |" in card()
    assert f"revision: {commit}" in Path("out/recipe.yaml").read_text().replace("'", "")
    stated = DatasetCard(card()).data
    assert stated.license is None and stated.source_datasets == ["org/tasks"]


def test_users_text_stays_text_in_the_card(cli, run):
    markup = "a|b <img src=x> [c](d) *e*\n---\n```\n# f\n</details><script>"

    def change(description):
        description["recipe"]["policy"]["model"] = markup
        description["recipe"]["sampling"]["prefill"] = markup

    alter_json("run/run.json", change)
    alter(run, "rollouts", lambda row: {"kept": False, "drop_reason": markup})
    publish(cli, run)
    page = MarkdownIt().enable("table").render(DatasetCard(card()).text)
    assert page.count("<td>a|b &lt;img src=x&gt; [c](d) *e* --- ``` # f") >= 2
    assert page.count("<h1>") == page.count("</details>") == 1
    assert not any(tag in page for tag in ("<img", "<script", "<a ", "<em>"))


def test_bad_input_is_refused_and_nothing_is_overwritten(cli, run, hub):
    Path("mine").mkdir()
    Path("mine/README.md").write_text("mine")
    before = snapshot(".")
    for arguments, cause in [
        ([run, "data"], "OWNER/NAME"),
        ([run, "me/my data"], "OWNER/NAME"),
        (["nowhere", "me/data"], "no folder"),
        ([run, "me/data", "--policy"], "not trained a policy"),
        ([run, "me/data", "--license", "MIT License"], "--license"),
        ([run, "me/data", "--shard-mb", "nan"], "--shard-mb"),
        ([run, "me/data", "--dry-run", ""], "name of a folder"),
        ([run, "me/data", "--dry-run", "mine"], "new or empty"),
        ([run, "me/data", "--dry-run", "mine/README.md"], "is a file"),
        ([run, "me/data", "--dry-run", "mine/README.md/x"], "Cannot write"),
        ([run, "me/data", "--dry-run", run], "inside"),
    ]:
        assert cause in cli("publish", *arguments, code=2).message
    assert snapshot(".") == before and not hub.repositories
    next(Path(run, "rollouts").rglob("*.parquet")).write_bytes(b"PAR1 cut short")
    assert "Cannot read" in publish(cli, run, code=2).message


def test_an_imported_run_names_its_file_and_command(cli, counter):
    groups = [
        {"tokens": [[5, 6, n], [5, 6, 9]], "masks": [[-100, -100, n], [-100, -100, 9]]}
        | {"scores": [1.0, 0.0]}
        for n in (7, 8)
    ]
    Path("groups.jsonl").write_text("\n".join(map(json.dumps, groups)))
    cli("import", Path("groups.jsonl").absolute(), "--model", counter, "--out", "run")
    publish(cli, "run")
    assert f"rollmill import groups.jsonl --model {counter.name} --out run" in card()
    assert len(load("out", "rollouts")["train"]) == 4
    assert not places_of([counter.parent, Path.cwd()], "out")


def test_held_out_tasks_can_be_left_out(cli, run, on_server):
    cli("evaluate", *on_server, "--set", "evaluation.tasks=5", "--out", "tested")
    Path("tested/evals").rename("run/evals")
    next(Path("tested/tasks").iterdir()).rename("run/tasks/part-000009.parquet")
    assert "--no-evals" in publish(cli, run).out
    assert (len(read("out", "evals")), len(read("out", "tasks"))) == (5, 17)
    publish(cli, run, "--no-evals")
    assert not places_of([row["task_hash"] for row in read(run, "evals")], "out")
    assert not Path("out/evals").exists() and len(read("out", "tasks")) == 12


def test_a_curated_run_is_published_clean_with_all_its_steps(cli, run, server, monkeypatch):
    leaked = read(run)[0]
    Path("test-set.jsonl").write_text(json.dumps({"prompt": leaked["task_prompt"]}))
    cli(
        "curate",
        run,
        "--overlap",
        "test-set.jsonl",
        "--where",
        "sample_index < 3",
        "--out",
        "clean",
    )
    stayed = [row for row in read("clean") if not row["removed"]]
    assert 0 < len(stayed) < 36
    publish(cli, "clean")
    assert read("out") == stayed and "| curation | condition | 12 | 36 |" in card()
    assert not places_of([leaked["task_hash"], Path.cwd(), server.url], "out")
    cli("report", "out")

    commands = card().partition("## To make it again\n\n```sh\n")[2].partition("\n```")[0]
    Path("test-set.jsonl").rename("out/test-set.jsonl")
    monkeypatch.chdir("out")
    for command in commands.replace("URL", server.url).splitlines():
        cli(*shlex.split(command)[1:])
    again = [row["prompt_hash"] for row in read("run") if not row["removed"]]
    assert sorted(again) == sorted(row["prompt_hash"] for row in stayed)
