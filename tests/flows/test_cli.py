"""The command line, as it is built from the commands' options models."""

import shlex
import subprocess
import sys
from typing import get_args

import pytest
from pydantic import BaseModel

import rollmill
from rollmill.flows.cli.parser import parse
from rollmill.flows.commands import COMMANDS
from rollmill.flows.commands.shared import ALGOS
from rollmill.flows.display import CommandOutput
from rollmill.flows.options import Command, argument, option, options_of
from rollmill.pipeline.envs.registry import settings_class
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.recipe.training import Algo
from rollmill.pipeline.recipe.validation import field_names


def parsed(line):
    return parse(shlex.split(line)).options


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_every_flag_and_its_examples_parse(cli, name):
    shown = cli(name, "--help").out.split()
    assert name in cli("-h").out.split()
    for own in options_of(COMMANDS[name]):
        assert (own.metavar.split()[0] if own.positional else own.flag) in shown
    for example in COMMANDS[name].examples:
        assert parsed(f"{name} {example}").command == name


def test_help_imports_nothing_heavy():
    script = (
        "import sys; from rollmill.flows.cli.main import main\n"
        "assert main(['--help']) == main(['run', '--help']) == 0\n"
        "print(*sys.modules, file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    heavy = {"duckdb", "numpy", "polars", "prefect", "pyarrow", "pydantic", "torch"}
    assert not heavy & set(done.stderr.decode().split())


def test_the_version_and_no_command(cli):
    assert cli("--version").out == f"rollmill {rollmill.__version__}\n"
    assert "rollmill run smallest-number" in cli(code=2).err


@pytest.mark.parametrize(
    "line, fields",
    [
        ("generate math", {}),
        ("generate math --groups 1 --groups=2", {"groups": 2}),
        ("generate --base-url a math --base-url b", {"policy.base_url": ["a", "b"]}),
        ("generate math --seed -1 --model=-x", {"seed": -1, "policy.model": "-x"}),
        ("generate math --set a.b=c --set a.b=2 --set d=e=f", {"a.b": 2, "d": "e=f"}),
        ("generate math --seed 0 --set seed=5", {"seed": 0}),
        ("run math --no-train --screen", {"train.enabled": False, "screen.enabled": True}),
        ("curate a --where '-x > 1' --where '-- y'", {"curate.where": ["-x > 1", "-- y"]}),
        ("curate a --overlap '{path: b}' --overlap c", {"curate.overlap": [{"path": "b"}, "c"]}),
        ("curate a --seed 3", {"curate.seed": 3}),
    ],
)
def test_flags_set_recipe_fields(line, fields):
    assert parsed(line).recipe_fields() == fields


def test_every_field_that_a_flag_sets_is_in_the_recipe():
    fields = {own.sets for model in COMMANDS.values() for own in options_of(model) if own.sets}
    of_some_environments = set(field_names(settings_class("prompts"), "env."))
    for dotted in fields - of_some_environments:
        kind = Recipe
        for name in dotted.split("."):
            kinds = [kind, *get_args(kind)]
            section = next(k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel))
            assert name in section.model_fields, dotted
            kind = section.model_fields[name].annotation
    assert get_args(Algo) == ALGOS


def test_arguments_may_surround_flags_or_follow_two_dashes():
    assert parsed("query a --format csv b c").words == ["a", "b", "c"]
    assert parsed("train --algo sft -- -a --b").runs == ["-a", "--b"]


def test_sql_may_begin_with_a_comment(cli, on_server):
    cli("generate", *on_server, "--groups", 1, "--out", "run")
    answer = cli("query", "run", "-- what is it?\nSELECT 7 AS n", "--format", "json")
    assert answer.json() == [{"n": 7}]


@pytest.mark.parametrize(
    "line, cause",
    [
        ("genrate math", "genrate"),
        ("generate", "RECIPE"),
        ("generate math --gro 3", "--gro"),
        ("generate math --groups 1.5", "--groups"),
        ("generate math --groups", "--groups"),
        ("generate math --base-url a extra", "(extra)"),
        ("generate math --engine other", "'embedded', 'vllm', 'openai'"),
        ("generate math --small=no", "--small"),
        ("generate math --set a..b=1", "FIELD=VALUE"),
        ("export run --out a.jsonl", "--format"),
        ("rescore a extra", "(extra)"),
        ("query run --other", "--other"),
        ("publish run me/data --dry-run --public", "'--dry-run' requires an argument"),
    ],
)
def test_a_wrong_command_line_is_one_line_and_exit_code_2(cli, line, cause):
    result = cli(*shlex.split(line), code=2)
    assert cause in result.message and len(result.err.splitlines()) == 1 and not result.out


class GreetCommand(Command):
    """Greet someone."""

    command = "greet"
    has_json = True

    who: str = argument("NAME", "whom to greet")
    times: int = option("how often", "N", default=1)

    def execute(self):
        return CommandOutput([f"Hello, {self.who}."] * self.times, {"times": self.times})


def test_one_model_gives_flags_a_function_and_flow_parameters(cli, monkeypatch):
    from rollmill.flows.orchestration.flow import make_flow

    monkeypatch.setitem(COMMANDS, "greet", GreetCommand)
    assert cli("greet", "Ada").out == "Hello, Ada.\n"
    assert cli("greet", "Ada", "--times", 2, "--json").json() == {"times": 2}
    assert rollmill.command("greet", "Ada", times=3).summary.count("Ada") == 3
    schema = make_flow(GreetCommand, f"{__name__}.greet").parameters
    assert schema.required == ["who"]
    expected = {"type": "integer", "default": 1, "description": "how often"}
    assert expected.items() <= schema.properties["times"].items()
