import json
import re
from pathlib import Path

import pyarrow as pa
import pytest
from huggingface_hub import DatasetCard

from rollmill.pipeline.datasets.publish import columns
from rollmill.pipeline.datasets.publish.description import PUBLIC_RECIPE_SECTIONS
from rollmill.pipeline.datasets.publish.scrubber import Scrubber
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.schemas.tables import SCHEMAS
from support.published import alter, alter_json, places_of
from support.runs import read

KEY, OTHER_KEY = "an-odd-key-0123456789", "sk-proj-" + "a1" * 16
ERROR = (
    f"{KEY} and {OTHER_KEY} at https://gateway.example.com/v1 or 10.1.2.3:8000: "
    "no file '/srv/alice smith/x.json', nor /opt/alice/y.py"
)
PRIVATE = [KEY, OTHER_KEY, "gateway", "10.1.2.3", "127.0.0.1", "alice", "gpu-7", "my-team"]


@pytest.fixture
def judged(cli, new_server, monkeypatch):
    """From a recipe, a task file and a reward function in a private folder, and two servers."""
    monkeypatch.setenv("JUDGE_ACCESS", KEY)
    (home := Path("alice home")).mkdir()
    prompts = [{"prompt": f"Why {n}?", "from": "/home/alice/a b.txt"} for n in range(4)]
    (home / "tasks.jsonl").write_text("\n".join(map(json.dumps, prompts)))
    (home / "bonus.py").write_text("def short(completion):\n    return 0.0\n")
    (home / "mine.yaml").write_text(
        "extends: philosophy\n"
        "env: {tasks: tasks.jsonl, shaping: [bonus.py:short], eval_share: 0, primed_share: 0}\n"
        "judge: {api_key_env: JUDGE_ACCESS}\n"
    )
    policy, judge = new_server("/srv/alice/models/thinker"), new_server("/srv/alice/judge")
    policy.reply = lambda prompt, rng: f"Because of {rng.random()}."
    judge.reply = lambda prompt, rng: f"\\boxed{{{rng.choice('AB')}}}"
    cli(
        *("generate", home / "mine.yaml", "--engine", "openai", "--groups", 4, "--group-size", 3),
        *("--model", policy.model, "--base-url", policy.url, "--out", home / "run"),
        *("--judge-model", judge.model, "--judge-url", judge.url),
    )
    # A new recipe may not hold a key, but a stored one can.
    nested = {"extra_body": {"headers": {"Authorization": "gateway-pass"}}}
    alter_json(home / "run/run.json", lambda own: own["recipe"]["judge"].update(nested))
    return home / "run"


def test_the_report_is_scrubbed_as_a_dataset_is(cli, judged, monkeypatch):
    monkeypatch.setenv("GATE", "Bearer gate-0123456789")
    headers = {"headers": {"X-Gate": "GATE"}}
    alter_json(judged / "run.json", lambda own: own["recipe"]["policy"].update(headers))
    error = f"{'x' * 280} https://gateway.example.com/t/alice/v1 gate-0123456789 {ERROR}"
    failed = {"status": "scorer_error", "error": error, "format_error": "/opt/alice/y.py"}
    failed |= {"env": "/home/alice/env.py", "task_id": "/home/alice/1.txt", "completion": KEY}
    alter(judged, "rollouts", lambda row: failed | {"reward_parts": '{"/home/alice/r.py": 1}'})
    alter(judged, "judgements", lambda row: {"status": "unreadable", "error": ERROR})
    alter(judged, "metrics", lambda row: {"stage": "warning", "text": ERROR})
    printed = cli("report", judged, "--out", "page/report.html", "--json").json()["findings"]
    page = re.sub(r'<script id="plotly".*?</script>', "", Path("page/report.html").read_text())
    assert "no file 'x.json', nor y.py" in page
    private = [*PRIVATE, "gate-0123", str(Path.cwd())]
    assert [word for word in private if word in page + str(printed)] == []
    cli("publish", judged, "me/data", "--dry-run", "out")
    assert places_of(["gate-0123", "GATE"], "out") == []


def test_removed_rows_of_a_judged_run_leave_numbers_and_no_text(cli, judged):
    gone = [row for row in read(judged) if row["task_index"] == 0 or row["sample_index"] == 0]
    quoting = {"format_error": "not Private", "given_answer": "Private", "error": "Private"}
    alter(judged, "rollouts", lambda row: quoting if row in gone else None)
    cli("curate", judged, "--where", "task_index > 0 AND sample_index > 0", "--out", "clean")
    cli("publish", "clean", "me/data", "--dry-run", "out")
    [prompt] = {row["prompt"][-1]["content"] for row in gone if row["task_index"] == 0}
    assert not places_of(["Private", prompt[-6:], *(row["completion"] for row in gone)], "out")
    assert cli("query", "out", "judge_requests").out == cli("query", judged, "judge_requests").out


def test_no_key_address_or_path_is_in_any_file(cli, judged):
    def plant(description):
        policy = description["recipe"]["policy"]
        policy["server"] = {
            "python": "/opt/alice/bin/python",
            "env": {"HTTPS_PROXY": "gateway"},
            "args": ["--host", "gateway", "--download-dir=/mnt/alice/hf", "--seed", "1"],
        }
        description["recipe"]["wandb"] = {"entity": "my-team"}
        description["flags"]["fields"]["policy.server.env.PROXY"] = "gateway"
        description["parents"] = [{"run_id": "gone", "path": "/home/alice/runs/first"}]
        moved = {"field": "policy.base_url", "from": ["http://gpu-7:80/v1"], "to": []}
        description["changes"] = [moved]
        description["scored_columns"] = ["from"]  # or it would not be published at all

    alter_json(judged / "run.json", plant)
    noted = {"error": f"{ERROR} on gpu-7", "format_error": ERROR, "env": "/home/alice/env.py"}
    alter(judged, "rollouts", lambda row: noted | {"drop_reason": "in /home/alice/test.csv"})
    alter(judged, "judgements", lambda row: {"error": ERROR})
    alter(judged, "metrics", lambda row: {"text": ERROR})
    private = [*PRIVATE, Path.cwd()]
    assert {word for word, _ in places_of(private, judged)} == set(private)

    cli("publish", judged, "me/data", "--dry-run", "out")
    assert places_of(private, "out") == []
    assert read("out", "judgements") and read("out", "metrics")
    row, recipe = read("out")[0], json.loads(Path("out/run.json").read_text())["recipe"]
    assert (row["model"], json.loads(row["metadata"])["from"]) == ("thinker", "a b.txt")
    assert row["format_error"] == (
        "[key] and [key] at [address] or [address]: no file 'x.json', nor y.py"
    )
    assert recipe["policy"]["server"]["args"] == ["--download-dir=hf", "--seed", "1"]
    assert recipe["env"]["shaping"][0]["function"] == "bonus.py:short"
    card = DatasetCard.load("out/README.md")
    assert "model-labelled" in card.data.tags and "rewards are model-labelled" in card.text


def test_unknown_sections_and_settings_named_like_keys_or_addresses_stay_private(cli, run):
    def plant(description):
        recipe, fields = description["recipe"], description["flags"]["fields"]
        recipe["backup"] = {"to": "acme-bucket/runs", "options": {"key": "acme-login"}}
        fields["backup.to"] = description["node"] = "acme-box"
        description["changes"] = [{"field": "backup.to", "from": "acme-old", "to": None}]
        recipe["env"] |= {"api_key": "acme-pass-1", "grader_host": "acme-7", "answer_key": "gold"}
        recipe["env"]["tasks"] = fields["env.tasks"] = {"path": "acme/tasks.jsonl"}
        recipe["curate"] = {"overlap": [{"path": "acme/my sets/exam"}, {"path": "openai/gsm8k"}]}
        recipe["policy"]["price"], recipe["budget"]["tokens"] = {"input": 1, "output": 2}, 5000

    alter_json(Path(run, "run.json"), plant)
    alter(run, "rollouts", lambda row: {"error": "acme-7 refused acme-pass-1"})
    cli("publish", run, "me/data", "--dry-run", "out")
    assert places_of(["acme"], "out") == []
    recipe = json.loads(Path("out/run.json").read_text())["recipe"]
    assert [own["path"] for own in recipe["curate"]["overlap"]] == ["exam", "openai/gsm8k"]
    assert (recipe["env"]["answer_key"], recipe["env"]["tasks"]["path"]) == ("gold", "tasks.jsonl")
    assert (recipe["policy"]["price"]["output"], recipe["budget"]["tokens"]) == (2, 5000)


def test_every_section_of_a_recipe_is_published_or_meant_to_be_private():
    undecided = Recipe.model_fields.keys() - PUBLIC_RECIPE_SECTIONS - {"wandb", "mirror", "ray"}
    assert not undecided, (
        f"Is {undecided} safe to publish? If so, add it to PUBLIC_RECIPE_SECTIONS in "
        "pipeline/datasets/publish/description.py. If not, add it to this test's private ones."
    )


def holds_text(kind):
    children = (kind.field(number).type for number in range(kind.num_fields))
    return any(map(holds_text, children)) if kind.num_fields else not pa.types.is_primitive(kind)


def test_every_column_with_text_has_one_kind_of_privacy():
    kinds = [columns.CONTENT, columns.MESSAGES, columns.NAMES, columns.FIELDS, columns.LABELS]
    listed = [name for kind in (*kinds, columns.PRIVATE) for name in kind]
    fields = [field for schema in SCHEMAS.values() for field in schema]
    with_text = {field.name for field in fields if holds_text(field.type)}
    assert not (undecided := with_text - set(listed)), (
        f"How private is {undecided}? Add it to one of the kinds of text in "
        "pipeline/datasets/publish/columns.py, which says what publishing does to each."
    )
    assert sorted(listed) == sorted(with_text), "A name is listed twice, or is no column of text."
    nested = {field.name for field in fields if field.type != pa.string()} & with_text
    assert nested <= columns.CONTENT | columns.LABELS, "Lists and structs cannot be scrubbed."


def test_a_judgement_that_quotes_a_removed_row_stays_behind(cli, judged):
    gone = read(judged)[0]
    alter(judged, "rollouts", lambda row: {"removed": row["rollout_id"] == gone["rollout_id"]})
    cli("publish", judged, "me/data", "--dry-run", "out")
    assert places_of([gone["completion"]], "out") == []
    others = [j for j in read(judged, "judgements") if gone["rollout_id"] not in j["rollout_ids"]]
    assert len(read("out", "judgements")) == len(others) > 0


def test_prompts_and_replies_stay_as_they_are_but_a_live_key_is_not_made_public(
    cli, run, hub, monkeypatch
):
    link = json.dumps({"source": "https://example.org/a/b", "id": "test/algebra/1.json"})
    prompt = [{"role": "user", "content": ERROR}]
    data = {"completion": ERROR, "task_prompt": prompt, "metadata": link, "task_id": "Eval/1"}
    alter(run, "rollouts", lambda row: data)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    warning = cli("publish", run, "me/data", "--dry-run", "out").err
    assert "rollouts.completion, rollouts.task_prompt" in warning and KEY not in warning
    assert read("out") == read(run)
    assert "A key" in cli("publish", run, "me/data", "--public", code=2).message
    assert not hub.repositories


@pytest.mark.parametrize(
    ("text", "public"),
    [
        (
            "HTTPConnectionPool(host='box', port=80)",
            "HTTPConnectionPool(host='[address]', port=80)",
        ),
        ("reach [::1]:8000, node3:8000 or db.internal", "reach [address], [address] or [address]"),
        ("Authorization: Bearer abcdefgh1234", "Authorization: Bearer [key]"),
        ('File "C:\\Users\\bob\\my env.py", in ~/a/b.py', 'File "my env.py", in b.py'),
        ("in /home/bob", "in [path]"),
        ("/c/hub/models--org--m/snapshots/" + "a" * 40, "org/m"),
        *((text, text) for text in ["no </think> or </answer>", "1/2/3 and/or x.py:1234", "a/b"]),
    ],
)
def test_the_usual_shapes_are_found_and_look_alikes_are_not(text, public):
    assert Scrubber([], [], []).message(text) == public
