import asyncio

import psutil
import pytest
from pydantic import ValidationError

from rollmill import EnvSettings, InputError, RollmillError
from rollmill.pipeline.envs.tools.toolbox import RecipeTools
from support.tools import SCRIPTED_SERVER, called, episode

SDK_SERVER = '''
import asyncio, os
from mcp.server.mcpserver import Image, MCPServer

server = MCPServer("shop")

@server.tool()
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b

@server.tool(name="env.read")
def read(name: str) -> str:
    return os.environ.get(name, "unset")

@server.tool()
async def wait() -> str:
    await asyncio.sleep(600)

@server.tool()
def picture() -> Image:
    return Image(data=b"x", format="png")

@server.tool()
def hidden() -> None: ...

server.run()
'''


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "a-private-key")
    loaded, others = [], set(psutil.Process().children())

    def load(code=SCRIPTED_SERVER, timeout_s=30, **changes) -> RecipeTools:
        (tmp_path / "server.py").write_text(code)
        server = {"command": "python", "args": ["server.py", "${SHOP_KEY}"], "cwd": str(tmp_path)}
        server |= {"variables": ["SHOP_KEY"], **changes}
        loaded.append(RecipeTools(EnvSettings(name="x", tools=[server], tool_timeout_s=timeout_s)))
        loaded[-1].check()
        return loaded[-1]

    yield load
    for tools in loaded:
        tools.close()
    assert set(psutil.Process().children()) <= others


def run(tools, *calls):
    return asyncio.run(episode(tools, *calls))


def test_the_tools_of_a_real_server(load, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "not passed")
    tools = load(SDK_SERVER, 3, only=["add", "env.read", "wait", "picture"])
    toolbox = asyncio.run(tools.toolbox([], has_state=True))
    add = toolbox.schemas[0]["function"]
    assert (add["description"], add["parameters"]["required"]) == ("Adds two numbers.", ["a", "b"])
    assert not toolbox.has_state(called("add"))

    async def main():
        calls = [
            called("wait"),
            called("add", a=1, b=2),
            called("env_read", name="SHOP_KEY"),
            called("env_read", name="OTHER_KEY"),
            called("env_read", name="\ud800"),
            called("picture"),
            called("hidden"),
            called("add", a="one", b=2),
        ]
        return [result.text for result in await asyncio.gather(*map(toolbox.call, calls))]

    *results, wrong = asyncio.run(main())
    assert results == [
        "Error: wait was stopped after 3 s.",
        "3",
        "a-private-key",
        "unset",
        "Error: the arguments for env_read are not valid Unicode.",
        "[image left out]",
        "Error: there is no tool 'hidden'. Tools: add, env_read, wait, picture.",
    ]
    assert wrong.startswith("Error: ") and "valid integer" in wrong


@pytest.mark.parametrize(("per_episode", "second"), [(False, "3"), (True, "1")])
def test_a_server_is_shared_or_an_episodes_own(load, per_episode, second):
    tools = load(per_episode=per_episode)
    assert run(tools, called("count"), called("count")) == ["1", "2"]
    assert run(tools, called("count")) == [second]
    assert asyncio.run(tools.toolbox([], has_state=False)).has_state(called("act")) == per_episode


def test_a_dead_server_is_an_error_and_no_result(load, tmp_path, monkeypatch):
    from rollmill.pipeline.envs.tools import mcp_servers

    tools = load()
    assert run(tools, called("act", how="refuse")) == ["Error: bad key ${SHOP_KEY}"]
    with pytest.raises(mcp_servers.ServerError, match=r"server\.py ended\. It said: out of luck"):
        run(tools, called("act", how="die"))
    assert run(tools, called("count")) == ["1"]

    (tmp_path / "broken").touch()
    with pytest.raises(mcp_servers.ServerError):
        run(tools, called("act", how="die"))
    with pytest.raises(RollmillError, match="did not start"):
        run(tools, called("count"))
    with pytest.raises(InputError, match=r"did not start. It said: cannot log in with \$\{SHOP"):
        load()


def test_a_server_that_stops_answering_is_an_error(load, monkeypatch):
    from rollmill.pipeline.envs.tools import mcp_servers

    monkeypatch.setattr(mcp_servers, "_RECOVERY_S", 0.05)
    with pytest.raises(mcp_servers.ServerError, match="stopped answering"):
        run(load(timeout_s=0.05), called("act", how="hang"))


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"only": ["cont"]}, "has no tool cont. It has: act, count"),
        ({"command": "./no-such-server"}, "the command ./no-such-server, which is not found"),
        ({"variables": ["SHOP_KEY", "ROLLMILL_UNSET"]}, "ROLLMILL_UNSET, which is unset"),
    ],
)
def test_a_server_that_cannot_work_is_refused(load, changes, said):
    with pytest.raises(InputError, match=said):
        load(**changes)


@pytest.mark.parametrize(
    "server",
    [
        {"args": ["--api-key", "abc"]},
        {"args": ["--token=abc"]},
        {"args": ["postgres://me:abc@db/shop"]},
        {"args": ["${UNLISTED}"]},
        {"variables": ["KEY=abc"]},
    ],
)
def test_a_key_is_never_stored(server):
    with pytest.raises(ValidationError, match="variables"):
        EnvSettings(name="x", tools=[{"command": "serve", **server}])
