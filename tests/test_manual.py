"""Runs the examples of the README and the manual, and checks their links.

A page's blocks run in order, in one empty folder. A Python or YAML block whose first line is
`# NAME.py` or `# NAME.yaml` is saved as that file. A block that opens with "```sh not-run" needs
something that is not here, such as a GPU; its commands and recipes are only validated.
"""

import json
import re
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from rollmill.flows.cli.parser import parse
from rollmill.flows.commands import init
from rollmill.flows.orchestration.server import any_server
from rollmill.pipeline.envs.registry import BUILT_IN, settings_class
from rollmill.pipeline.recipe import files
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.recipe.validation import field_names, validate_recipe
from support.paths import ROOT
from support.runs import SMALL_MODEL
from support.scripted_server import counts_with
from support.tiny_models import make_tokenizer

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
MANUAL = [page for page in PAGES if page.name not in ("CHANGELOG.md", "architecture.md")]
API_MODEL = "gpt-4.1-mini"
AMOUNTS = {"groups": 6, "demonstrations": 8, "tasks": 6, "rounds": 2}

each_page = pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)


def blocks(page):
    """Each example's language, whether it runs here, and its text."""
    for token in MarkdownIt().parse(page.read_text()):
        if token.type in ("fence", "code_block") and token.info != "text":
            assert re.fullmatch("(sh|python|yaml)( not-run)?", token.info), token.content
            yield token.info.split()[0], "not-run" not in token.info, token.content


def commands(script):
    """One for each line, with any here-document that it opens."""
    script = script.replace("\\\n", "")
    return [found[0] for found in re.finditer(r"(?m)^.*<<'EOF'\n(?s:.*?)^EOF$|^.+", script)]


def file_name(text):
    return (found := re.match(r"# (\S+\.(?:py|yaml))\n", text)) and found[1]


def api_reply(prompt, rng):
    if prompt.startswith("Judge a completion"):
        return "\\boxed{PASS}" if "PASS" in prompt else "\\boxed{9}"
    if "\\boxed{A}" in prompt:
        return f"\\boxed{{{rng.choice('AB')}}}"
    if found := re.search(r"What is (\d+) \+ (\d+)", prompt):
        answer = int(found[1]) + int(found[2]) + rng.randrange(2)
        return f"\\boxed{{{answer}}}" if "\\boxed" in prompt else str(answer)
    if found := re.search(r"order from this email: \D*(\d+) (\w+)", prompt):
        return json.dumps({"item": found[2], "quantity": int(found[1]), "urgent": "!" in prompt})
    if '"stars"' in prompt:
        return '{"stars": 4, "faults": ["Lid"]}'
    if '"topics"' in prompt or '"grade"' in prompt:
        return '{"grade": 4}' if '"grade"' in prompt else '{"topics": ["Acids", "Wills"]}'
    if re.search("Letters?: ", prompt):
        return counts_with(0.5)(prompt, rng)
    return rng.choice(["Lima", "Nairobi"])


@pytest.fixture(scope="module")
def prefect_server():
    """`rollmill run` would start one for each example."""
    with any_server():
        yield


@pytest.fixture
def scaled_down(cli, counter, new_server, monkeypatch):
    """Gives a text tiny models, local servers and small amounts, as the recipes now have."""
    api, vllm = new_server(API_MODEL), new_server(counter, make_tokenizer())
    api.reply = api_reply
    monkeypatch.setenv("OPENAI_BASE_URL", api.url)
    stand_ins = {
        SMALL_MODEL: str(counter),
        "HuggingFaceTB/SmolLM2-360M-Instruct": str(counter),
        "Qwen/Qwen3-4B": str(counter),
        "https://api.openai.com/v1": api.url,
        "http://localhost:8000/v1": vllm.url,
    }

    def scale(text):
        for real, stand_in in stand_ins.items():
            text = text.replace(real, stand_in)
        assert not re.search(r"\w://(?!127\.0\.0\.1:)", text), "it needs a stand-in, or not-run"
        return re.sub(
            rf"\b({'|'.join(AMOUNTS)})(: | |=)(\d+)",
            lambda found: f"{found[1]}{found[2]}{min(int(found[3]), AMOUNTS[found[1]])}",
            text,
        )

    def copy(path, folder):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, path.name).write_text(scale(path.read_text()))
        return Path(folder, path.name).resolve()

    for example in ROOT.glob("examples/*.*"):
        copy(example, "examples")
    recipes = {name: copy(path, "built-in") for name, path in files.built_in_recipes().items()}
    monkeypatch.setattr(files, "built_in_recipes", lambda: recipes)
    for name in ("_REWARD_RECIPE", "_ENVIRONMENT_RECIPE"):
        monkeypatch.setattr(init, name, scale(getattr(init, name)))
    return scale


@each_page
@pytest.mark.slow
def test_the_examples_run(page, cli, scaled_down, request):
    for language, runs_here, text in blocks(page):
        if not runs_here:
            continue
        if name := file_name(text):
            assert page.read_text().count(name) > 1, f"no example uses {name}"
            Path(name).write_text(scaled_down(text))
        elif language == "python":
            exec(compile(scaled_down(text), page.name, "exec"), {})
        else:
            assert language == "sh", "a recipe needs a file name, and a command that uses it"
            for command in commands(scaled_down(text)):
                if command.startswith(("rollmill run ", "rollmill chain ")):
                    request.getfixturevalue("prefect_server")
                if command.startswith("rollmill "):
                    cli(*shlex.split(command, comments=True)[1:])
                else:
                    subprocess.run(["sh", "-ec", command], check=True)


@each_page
def test_the_other_examples_are_valid(page, tmp_path):
    for language, runs_here, text in blocks(page):
        if runs_here:
            continue
        if language == "yaml":
            (path := tmp_path / file_name(text)).write_text(text)
            validate_recipe(files.read_recipe(str(path), small=False), path.name, settings_class)
            continue
        assert language == "sh"
        subprocess.run(["sh", "-nc", text], check=True)
        for command in commands(text):
            if command.startswith("rollmill "):
                options = parse(shlex.split(command, comments=True)[1:]).options
                name = getattr(options, "recipe", None) or "quickstart"
                tree = files.read_recipe(name, small=False)
                tree = files.with_fields(tree, options.recipe_fields())
                validate_recipe(tree, name, settings_class)


def test_the_recipe_keys_in_the_text_exist():
    keys = {*field_names(Recipe)}
    keys.update(*(field_names(settings_class(name), "env.") for name in BUILT_IN))
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    text = "".join(page.read_text() for page in MANUAL)
    named = set(re.findall(rf"`(?:--set )?((?:{sections})\.[\w.]+)", text))
    assert named and named <= keys


def test_the_reference_is_up_to_date():
    for path, text in runpy.run_path(str(ROOT / "scripts/write_reference.py"))["pages"]().items():
        assert path.read_text() == text, "run `python scripts/write_reference.py`"


def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[.*?\]\((.*?)\)", (ROOT / "README.md").read_text())
    assert {ROOT / name for name in listed} == {*PAGES} - {ROOT / "README.md"}


def test_the_pages_that_code_names_exist():
    folders = ("benchmarks", "examples", "flows", "pipeline", "schemas", "scripts")
    paths = [ROOT / "prefect.yaml", *(p for name in folders for p in ROOT.glob(f"{name}/**/*.py"))]
    for path in paths:
        for name in re.findall(r"\bdocs/[\w-]+\.md", path.read_text()):
            assert (ROOT / name).exists(), f"{path} names {name}"


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"
