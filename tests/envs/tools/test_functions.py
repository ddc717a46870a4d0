from __future__ import annotations

import asyncio
import json
import sys
import threading
from functools import partial
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import BaseModel, Field

from rollmill import EnvSettings, InputError, RollmillError, Verdict
from rollmill.pipeline.envs.tools.toolbox import RecipeTools, without_middle
from support.tools import called, results


class Place(BaseModel):
    city: str
    floor: int = 0


def book(place: Place, nights: int, room: Literal["single", "double"] = "single") -> dict:
    """Books a room.

    Args:
        place: Where to stay.
        nights: How long,
            in nights.
    """
    return {"city": place.city, "nights": nights, "room": room}


def schema_of(function) -> dict:
    box = asyncio.run(RecipeTools(EnvSettings(name="x")).toolbox([function], has_state=True))
    return box.schemas[0]["function"]


def test_a_schema_comes_from_the_types_and_the_docstring():
    schema = schema_of(book)
    properties = schema["parameters"]["properties"]
    assert (schema["name"], schema["description"]) == ("book", "Books a room.")
    assert schema["parameters"]["required"] == ["place", "nights"]
    assert properties["nights"] == {"type": "integer", "description": "How long, in nights."}
    assert properties["room"] == {
        "type": "string",
        "enum": ["single", "double"],
        "default": "single",
    }
    assert schema["parameters"]["$defs"]["Place"]["required"] == ["city"]


@pytest.mark.parametrize(
    "rest", ["Parameters\n----------\nword : str\n    What to find.", ":param word: What to find."]
)
def test_numpy_and_sphinx_docstrings(rest):
    def find(word: str | None = None): ...

    find.__doc__ = f"Finds.\n\n{rest}"
    schema = schema_of(find)
    assert schema["description"] == "Finds."
    assert schema["parameters"]["properties"]["word"]["description"] == "What to find."


def test_arguments_are_converted_whatever_their_names():
    def odd(
        first: int,
        /,
        schema: str,
        _id: Annotated[int, Field(gt=0)],
        *,
        copy: tuple[int, ...] = Field((7,), description="Which."),
    ):
        return repr((first, schema, _id, copy))

    assert results(
        [book, odd],
        called("book", place={"city": "Oslo"}, nights="2"),
        called("odd", first=1.0, schema=42, _id=3),
        called("odd", first=1, schema="s", _id=0),
    ) == [
        '{"city":"Oslo","nights":2,"room":"single"}',
        "(1, '42', 3, (7,))",
        "Error: wrong arguments for odd. _id: Input should be greater than 0.",
    ]


def test_what_partial_has_fixed_is_hidden():
    def search(query: str, key: str):
        return query + key

    tool = partial(search, key="secret")
    assert "secret" not in json.dumps(schema_of(tool))
    good, bad = results([tool], called("search", query="q"), called("search", query="q", key="k"))
    assert good == "qsecret" and bad.startswith("Error: wrong arguments")


def test_a_method_is_described_once_and_a_closure_keeps_its_own_defaults():
    class Game:
        def move(self, steps: int): ...

    def closure(start):
        def count(first: int = start): ...

        return count

    assert schema_of(Game().move) is schema_of(Game().move)
    assert schema_of(closure(1)) is schema_of(closure(1))
    assert schema_of(closure(2))["parameters"]["properties"]["first"]["default"] == 2


@pytest.mark.parametrize(
    ("name", "arguments", "said"),
    [
        ("", "book(", "the tool call is malformed"),
        ("cook", "{}", "there is no tool 'cook'. Tools: book."),
        ("book", '{"nights": ', "the arguments for book are not valid JSON, at character 12."),
        ("book", "[1]", "the arguments for book must be a JSON object."),
        ("book", "[" * 100_000, "the arguments for book are too large."),
        ("book", "9" * 5000, "the arguments for book are too large."),
        ("book", "", "wrong arguments for book. place: Field required; nights: Field required."),
    ],
    ids=range(7),
)
def test_a_bad_call_is_answered(name, arguments, said):
    [text] = results([book], {"function": {"name": name, "arguments": arguments}})
    assert text.startswith(f"Error: {said}")


def test_a_failure_is_answered_and_the_next_call_runs():
    release = threading.Event()

    def act(how: str):
        {"raise": lambda: {}[object()], "exit": lambda: sys.exit(3), "hang": release.wait}[how]()

    async def later(how: str):
        await asyncio.sleep(0)
        act(how)

    calls = [called(name, how=how) for name in ("act", "later") for how in ("raise", "exit")]
    failed = ["Error: KeyError: <object object>", "Error: RuntimeError: it raised SystemExit(3)"]
    assert results([act, later], *calls) == failed * 2
    assert results([act], called("act", how="hang"), tool_timeout_s=0.05) == [
        "Error: act was stopped after 0.05 s."
    ]
    release.set()


def test_a_rollmill_error_stops_the_run():
    def search():
        raise RollmillError("The index is down.")

    with pytest.raises(RollmillError, match="index is down"):
        results([search], called("search"))


def test_results_are_the_same_text_in_every_process():
    def give():
        return {"set": {"b", "c", "a"}, "array": np.arange(2), "thing": object(), "é": None}

    def broken_text():
        return "\ud800"

    assert results([give, broken_text], called("give"), called("broken_text")) == [
        '{"set":["a","b","c"],"array":[0,1],"thing":"<object object>","é":null}',
        "\ufffd",
    ]


@pytest.mark.parametrize("length", [101, 1099, 100_000])
def test_a_long_result_loses_its_middle(length):
    cut = without_middle("<" + "x" * (length - 2) + ">", 100)
    head, note, tail = cut.split("\n")
    assert len(cut) <= 100 and head.startswith("<x") and tail.endswith("x>")
    assert note == f"[... {length - len(head + tail):,} characters cut ...]"


def untyped(word): ...
def starred(*words: str): ...
def unknown(word: Missing): ...  # noqa: F821
def opaque(lock: threading.Event): ...


@pytest.mark.parametrize(
    ("tools", "said"),
    [
        ([untyped], "untyped cannot be a tool: its parameter word has no type"),
        ([starred], r"starred cannot be a tool: it takes \*words"),
        ([unknown], "unknown cannot be a tool: name 'Missing' is not defined"),
        ([opaque], "opaque cannot be a tool: .*threading.Event'>.$"),
        ([lambda: 1], "<lambda> cannot be a tool: its name"),
        ([Place], "Place cannot be a tool: it is not a function"),
        ([book, book], "Two tools are named book"),
    ],
)
def test_a_tool_that_cannot_be_described_is_named(tools, said):
    with pytest.raises(InputError, match=said):
        results(tools)


def test_which_tools_have_state_and_give_verdicts(tmp_path):
    (tmp_path / "t.py").write_text("import rollmill\ndef win():\n  return rollmill.Verdict(1)\n")
    recipe_tools = RecipeTools(EnvSettings(name="x", tools=[f"{tmp_path}/t.py:win"]))

    class Game:
        def submit(self):
            return Verdict(0.5)

    def closure(): ...

    async def main():
        for has_state in (True, False):
            box = await recipe_tools.toolbox([Game().submit, closure, book], has_state=has_state)
            names = ("submit", "closure", "book", "win", "")
            with_state = [name for name in names if box.has_state(called(name))]
            assert with_state == ["submit", "closure"] * has_state
        assert (await box.call(called("submit"))).verdict == Verdict(0.5)
        with pytest.raises(InputError, match="win returned a Verdict"):
            await box.call(called("win"))

    asyncio.run(main())
