import pytest

from rollmill.pipeline.recipe.files import built_in_recipes, parse_value
from rollmill.pipeline.store.run_settings import Invocation, resolve


def recipe(name, small=False, **fields):
    return resolve(Invocation("generate", str(name), small, fields), None)[1]


@pytest.mark.parametrize("name", built_in_recipes())
def test_every_built_in_recipe_has_a_laptop_size(name):
    assert recipe(name).env.name == recipe(name, small=True).env.name
    assert recipe(name, small=True).policy.engine == "embedded"


def test_the_full_size_recipe():
    full = recipe("letter-counting")
    assert (full.policy.engine, full.policy.model, full.keep) == ("vllm", "Qwen/Qwen3-4B", 64)
    assert (full.sampling.group_size, full.sampling.max_tokens) == (16, 15360)
    assert (full.curriculum.start, full.curriculum.groups_to_move) == (3, 75)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_extends_another_and_finds_files_beside_itself(tmp_path, encoding):
    (tmp_path / "held-out.csv").touch()
    text = "extends: quickstart\r\nsampling: {prefill: é}\r\nevaluation: {file: held-out.csv}\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    mine = recipe(tmp_path / "mine.yaml", **{"evaluation.file.skip_bad_rows": True})
    assert (mine.sampling.prefill, mine.sampling.group_size) == ("é", 8)
    assert mine.evaluation.file.path == str(tmp_path / "held-out.csv")
    assert mine.evaluation.file.skip_bad_rows


@pytest.mark.parametrize(
    ("encoding", "first_line", "prefill"),
    [
        ("cp1250", "", "Pomyślmy krok po kroku, żeby znaleźć odpowiedź."),
        ("cp1252", "", "Réfléchissons à ce problème."),
        ("cp1252", "", "Let’s think – it costs £5."),
        ("cp1250", "# encoding: windows-1250", "Ł"),
        ("cp1252", "# encoding: windows-1252", "ñ"),
    ],
)
def test_the_encoding_of_a_recipe(tmp_path, encoding, first_line, prefill):
    text = f"{first_line}\nextends: quickstart\nsampling:\n  prefill: {prefill}\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    assert recipe(tmp_path / "mine.yaml").sampling.prefill == prefill


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("3", 3), ("0.5", 0.5), ("0.50", 0.5), ("1e-4", 1e-4), ("true", True), ("False", False)],
        *[("null", None), ("[1, 2]", [1, 2]), ("'3'", "3")],
        *[(text, text) for text in ("<answer>", "007", "no", "Answer: ", "# a", "2026-01-01", "")],
    ],
)
def test_values_of_set(text, value):
    assert parse_value(text) == value and type(parse_value(text)) is type(value)
