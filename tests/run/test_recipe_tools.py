"""`env.tools`, from a recipe to a published run."""

import json
import shutil
from pathlib import Path

import psutil
import pytest

from rollmill.pipeline.envs.registry import settings_class
from rollmill.pipeline.recipe.files import read_recipe
from rollmill.pipeline.recipe.validation import validate_recipe
from support.runs import read
from support.scripted_server import call, turns
from support.tools import SCRIPTED_SERVER

ENVIRONMENT = """
import rollmill

class Judged(rollmill.Episode):
    def step(self, reply):
        return rollmill.Verdict(1.0, True)

class Sums(rollmill.Environment):
    def task(self, key):
        return rollmill.Task([{"role": "user", "content": f"Add {key.index}."}])

    def episode(self, task):
        return Judged()

    def close(self):
        pass
"""
ADD = "def add(a: int, b: int):\n    return a + b\n"


@pytest.fixture
def recipe(cli, server, monkeypatch):
    monkeypatch.setenv("SHOP_LOGIN", "a-private-login")
    (folder := Path("alice/project")).mkdir(parents=True)
    for name, code in {"env.py": ENVIRONMENT, "sums.py": ADD, "shop.py": SCRIPTED_SERVER}.items():
        (folder / name).write_text(code)
    shop = {"command": "python", "args": ["shop.py", "--host", "db7"], "per_episode": True}
    tree = {
        "env": {"name": "env.py", "tools": ["sums.py:add", shop | {"variables": ["SHOP_LOGIN"]}]},
        "policy": {"engine": "openai", "model": "scripted", "base_url": server.url},
        "sampling": {"group_size": 2},
        "groups": 1,
    }
    (folder / "recipe.yaml").write_text(json.dumps(tree))
    server.reply = turns(call("add", a=1, b=2) + call("count"), "3")
    return folder / "recipe.yaml"


def results(run):
    return [[own["content"] for own in row["messages"][2:-1]] for row in read(run)]


def test_tools_beside_the_recipe_run_and_stay_private(cli, recipe):
    others = set(psutil.Process().children())
    cli("generate", recipe, "--out", "run")
    assert results("run") == [["3", "1"]] * 2
    assert set(psutil.Process().children()) <= others

    for name in ("sums.py", "shop.py"):
        code = (file := recipe.with_name(name)).read_text()
        file.write_text(code + "# edited\n")
        assert "or tool" in cli("generate", recipe, "--out", "run", code=2).message
        file.write_text(code)
    shutil.copytree(recipe.parent, "bobs")
    cli("generate", "bobs/recipe.yaml", "--out", "run")

    cli("publish", "run", "me/data", "--dry-run", "out")
    published = "".join(path.read_text() for path in Path("out").glob("*.*"))
    assert "sums.py:add" in published and "shop.py" in published
    assert [
        word for word in ("alice", "bobs", "db7", "SHOP_", "a-private") if word in published
    ] == []


def test_a_stored_recipe_starts_no_server_and_loads_no_tool(cli, recipe):
    cli("generate", recipe, "--out", "run")
    for name in ("sums.py", "shop.py"):
        recipe.with_name(name).write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    cli("rescore", "run", "--out", "again")
    assert [row["score"] for row in read("again")] == [1, 1]
    assert results("again") == results("run") and not Path("ran").exists()


@pytest.mark.parametrize(
    ("tools", "said"),
    [
        ("[bad.py:add]", "add cannot be a tool: its parameter a has no type"),
        ("[bad.py]", "Give `python`, FILE.py:NAME"),
        ("[gone.py:add]", "There is no file gone.py"),
        ("[{command: serve, arg: [1]}]", "unknown key 'env.tools.0.server.arg'"),
    ],
)
def test_a_bad_tool_is_refused_before_sampling(cli, server, recipe, tools, said):
    Path("bad.py").write_text("def add(a): ...")
    refused = cli("generate", recipe, "--out", "run", "--set", f"env.tools={tools}", code=2)
    assert said in refused.message and not Path("run/run.json").exists()


def test_a_ray_worker_gets_the_tools_files(recipe):
    from rollmill.pipeline.rollouts.ray.messages import relocate_recipe, user_files

    tree = read_recipe(str(recipe), small=False) | {"ray": {"address": "auto"}}
    tree["env"]["name"] = "letter-counting"
    loaded, node = validate_recipe(tree, "", settings_class), Path("node").absolute()
    for file in user_files(loaded):
        (copy := node / file.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    tree = relocate_recipe(loaded.model_dump(mode="json"), node)
    add, shop = validate_recipe(tree, "", settings_class).env.tools
    for file in (Path(add.removesuffix(":add")), *shop.scripts):
        assert file.is_relative_to(node) and file.is_file()
    assert shop.name == "shop.py"
