import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollmill.pipeline.envs.columns.template import Template
from rollmill.pipeline.envs.registry import environment_class
from rollmill.pipeline.envs.task import TaskKey
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.rows import Row
from rollmill.pipeline.store.run_settings import Invocation, resolve

ROW = {"text": "a {n} }}", "n": 18.0, "my col": "x", "a.b": "y", "none": None, "answer": "42"}


def prompts(recipe, tasks, **settings):
    fields = {"env.tasks": str(tasks)} | {f"env.{key}": own for key, own in settings.items()}
    resolved = resolve(Invocation("generate", str(recipe), False, fields), None)[1]
    env = environment_class(resolved.env.name)(resolved.env)
    tasks = [env.task(TaskKey(0, "train", index)) for index in range(env.size("train"))]
    env.close()
    ordered = sorted(tasks, key=lambda task: task.row_number)
    return [[turn["content"] for turn in task.prompt] for task in ordered]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{text}|{n}|{none}|", "a {n} }}|18||"),
        ("{my col} {My_Col} { a.b }", "x x y"),
        ("{{n}} {{{n}}}", "{n} {18}"),
        ('{{"a": {{"b": {n}}}}}', '{"a": {"b": 18}}'),
        ('{"a": {"b": {n}}, "c": {}}', '{"a": {"b": 18}, "c": {}}'),
        ("{\n  'a': [{'b': 1}]\n} {n}", "{\n  'a': [{'b': 1}]\n} 18"),
        (r"\boxed{answer} \boxed{} \n{n}", r"\boxed{answer} \boxed{} \n18"),
    ],
)
def test_what_a_template_gives(template, text):
    assert Template(template, "it").render(Row(ROW, "")) == text


@pytest.mark.parametrize("name", ["txet", "text.__class__", "text[0]", "n:.2f", "text!r", "0"])
def test_a_name_is_only_a_column(name):
    with pytest.raises(InputError, match="It has: 'text', 'n'") as error:
        Template(f"{{{name}}}", "it").render(Row(ROW, ""))
    assert repr(name) in str(error.value)


@pytest.mark.parametrize("template", ["{text", "text}", "{n} {text", "{n}} {{"])
def test_a_lone_brace_is_refused(template):
    with pytest.raises(InputError, match="without its partner"):
        Template(template, "it")


def test_typed_cells(tmp_path):
    row = {"d": datetime.date(2026, 3, 1), "l": ["é", None], "b": True, "f": 1e-7, "i": 2**60 + 1}
    pq.write_table(pa.Table.from_pylist([row]), path := tmp_path / "t.parquet")
    expected = f'2026-03-01 ["é", null] true 0.0000001 {2**60 + 1}'
    assert prompts("prompts", path, template="{d} {l} {b} {f} {i}") == [[expected]]


def test_only_the_named_columns_are_sent_and_a_row_may_lack_one(tmp_path):
    (path := tmp_path / "t.jsonl").write_text(
        '{"a": "1", "system": "Linux", "context": "c", "choices": ["p", "q"], "image": "i.png"}\n'
        '{"a": "2", "b": "3"}\n'
    )
    assert prompts("prompts", path, template="{a}/{b}") == [["1/"], ["2/3"]]
    with pytest.raises(InputError, match="line 1: it has nothing in 'b'"):
        prompts("prompts", path, template="About {b}")
    with pytest.raises(InputError, match="names no column"):
        prompts("prompts", path, template="About {{ b }}")


@pytest.mark.parametrize("recipe", ["math", "letter-counting", "philosophy", "humor"])
def test_other_environments_take_a_template_and_a_system_prompt(tmp_path, recipe):
    (path := tmp_path / "t.csv").write_text("x,y,system,question,answer\n1,2,own,Why?,3\n")
    [[system, asked]] = prompts(recipe, path, template="Add {x} and {y}.", system="Be {system}.")
    assert system == "Be own." and "Add 1 and 2." in asked and "Why?" not in asked
    [[system, asked]] = prompts(recipe, path, system="Ours.")
    assert system == "Ours." and "Why?" in asked


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_in_a_file_beside_the_recipe(tmp_path, encoding):
    (path := tmp_path / "t.csv").write_text("x,y\n1,2\n")
    (tmp_path / "my ask.txt").write_bytes("Voilà:\r\n{x}\r\n".encode(encoding))
    (recipe := tmp_path / "r.yaml").write_text(
        "extends: prompts\nenv:\n  template: my ask.txt\n  system: {y}\n"
    )
    assert prompts(recipe, path) == [["2", "Voilà:\n1"]]
    assert prompts(recipe, path, system="See notes.md")[0][0] == "See notes.md"
    with pytest.raises(InputError, match=r"Cannot read the prompt in gone\.txt"):
        prompts(recipe, path, system="gone.txt")
