import json
from pathlib import Path

import pyarrow.parquet as pq
import yaml
from huggingface_hub import DatasetCard

from support.published import places_of
from support.runs import read


def published(cli, *flags):
    printed = cli("publish", "run", "me/data", "--dry-run", "out", *flags).out
    card = DatasetCard.load("out/README.md")
    [default] = [own["config_name"] for own in card.data["configs"] if own.get("default")]
    return printed, card.text, default, pq.read_table(Path("out", default)).to_pylist()


def test_a_prompts_run_opens_with_its_table_and_keeps_unused_columns_back(cli, server):
    rows = [f"hidden-id{n},Text {n},hidden-answer,hidden-mail,shop" for n in range(3)]
    Path("mail.csv").write_text("\n".join(["id,text,answer,email,place", *rows]))
    schema = {"type": "object", "properties": {"stars": {"type": "integer"}}}
    Path("stars.json").write_text(json.dumps(schema))
    server.reply = lambda prompt, rng: "no JSON" if "Text 0" in prompt else '{"stars": 4}'
    cli(
        *("generate", "prompts", "--tasks", "mail.csv", "--schema", "stars.json", "--out", "run"),
        *("--template", "Rate ```{text}``` on /a/scale", "--system", "Be <b>fair</b>."),
        *("--engine", "openai", "--model", "scripted", "--base-url", server.url),
        code=3,
    )
    printed, card, default, table = published(cli, "--columns", "place")
    answer = {"place": "shop", "completion": '{"stars": 4}', "stars": 4}
    assert (default, table) == ("table", [{"text": f"Text {n}"} | answer for n in (1, 2)])
    assert not places_of(["hidden-", "email"], "out") and "id, answer, email" in printed
    opening = card.partition("## Configs")[0]
    assert "2 replies of scripted" in opening and '"text": "Text 1"' in opening
    assert "````text\nRate ```{text}``` on /a/scale\n````" in opening
    assert "```text\nBe <b>fair</b>.\n```" in opening
    assert "Pass rates" not in card and "GRPO and DPO." not in card
    recipe = yaml.safe_load(Path("out/recipe.yaml").read_text())
    assert set(recipe) == {"env", "seed", "policy", "sampling", "filter"}
    assert set(recipe["policy"]) == {"engine", "model"} and "max_turns" not in recipe["env"]
    refused = cli("publish", "run", "me/data", "--dry-run", "out", "--columns", "town", code=2)
    assert "no 'town'" in refused.message


def test_no_run_publishes_a_column_that_was_neither_sent_nor_scored_with(cli, server):
    Path("unit.py").write_text("def check(completion, unit):\n    return len(unit) - 1\n")
    rows = [{"id": f"hidden-{n}", "prompt": f"{n}?", "answer": n, "unit": "kg"} for n in range(2)]
    for more in ({"email": "hidden-mail", "phone": "hidden-phone"}, {"phone": "hidden-phone"}):
        Path("in.jsonl").write_text("\n".join(json.dumps(row | more) for row in rows))
        cli(
            *("generate", "math", "--tasks", "in.jsonl", "--group-size", 2, "--out", "run"),
            *("--engine", "openai", "--model", "scripted", "--base-url", server.url),
            *("--set", "env.shaping=[unit.py:check]"),
        )
    printed = published(cli)[0]
    assert not places_of(["hidden-", "email"], "out") and "id, phone, email." in printed
    assert all(json.loads(own["metadata"])["unit"] == "kg" for own in read("out"))


def test_a_scored_run_defaults_to_the_answers_that_passed(cli, run):
    _, card, default, rows = published(cli)
    assert default == "sft" and not any("999" in row["messages"][-1]["content"] for row in rows)
    assert rows[0]["messages"][-1]["content"] in card.partition("## Configs")[0]
    assert "learning_rate" not in card and "min_pass_rate" in card
