"""Later turns and tool calls, on the public chat templates that TRL ships."""

import functools
import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.models.chat_format import ChatFormat
from rollmill.pipeline.models.identity import PinnedModel
from rollmill.pipeline.recipe.engine import EngineSettings
from support.tiny_models import TEMPLATE, make_tokenizer

PROPERTIES = {"code": {"type": "string"}, "times": {"type": "integer"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES}
RUN = {"name": "run", "description": "Runs code.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": RUN}]
ASKED = [{"role": "user", "content": "Go"}]
STOPS = ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<|user|>", "<|observation|>"]
TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]

HERMES = '<tool_call>\n{"name": "run", "arguments": {"code": "  7\\n", "times": 2}}\n</tool_call>'
XML = (
    "<tool_call>\n<function=run>\n<parameter=code>\n  7\n\n</parameter>\n"
    "<parameter=times>\n2\n</parameter>\n</function>\n</tool_call>"
)
LLAMA = '{"name": "run", "parameters": {"code": "  7\\n", "times": 2}}'
GLM = (
    "<tool_call>run\n<arg_key>code</arg_key>\n<arg_value>  7\n</arg_value>\n"
    "<arg_key>times</arg_key>\n<arg_value>2</arg_value>\n</tool_call>"
)
MISTRAL = '[TOOL_CALLS]run[ARGS]{"code": "  7\\n", "times": 2}'
ARGUMENTS = {"code": "  7\n", "times": 2}
MODELS = {
    "qwen2_5": ("Hermes", HERMES),
    "qwen3": ("Hermes", HERMES),
    "qwen3_5_think": ("Qwen XML", XML),
    "qwen3_coder": ("Qwen XML", XML),
    "llama3_1": ("Llama", LLAMA),
    "llama3_2": ("Llama", LLAMA),
    "glm4moe": ("GLM", GLM),
    "mistral_medium_3_5": ("Mistral", MISTRAL),
    "smollm2": ("plain", HERMES),
    "gemma": ("plain", HERMES),
}
NUMBERED = (
    "{{ tools | tojson if tools }}{% set seen = namespace(results=0) %}{% for m in messages %}"
    "<|start|>{{ m.role }}\n{% if m.role == 'tool' %}{% set seen.results = seen.results + 1 %}"
    "{{ seen.results }} {{ m.name }}: {% endif %}{{ m.content }}{% for c in m.tool_calls %}"
    "((({{ c.function | tojson }}))){% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
BRACKETS = {"type": "function", "function": "{content}"}
BRACKETS = {"open": "(((", "close": ")))", "content": "json", "transform": BRACKETS}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """A format and its tokenizer, which is of bytes and the template's own control tokens."""

    @functools.cache
    def make(template, *, parses_brackets=False):
        if "{" not in template:
            folder = Path(find_spec("trl").origin).parent / "chat_templates"
            template = (folder / f"{template}.jinja").read_text()
        tokenizer, folder = make_tokenizer(TAGS), tmp_path_factory.mktemp("tokenizer")
        special = sorted(set(re.findall(r"<\|\w+\|>|\[/?[A-Z_]{4,}\]|<\w+_of_turn>", template)))
        tokenizer.add_special_tokens({"additional_special_tokens": ["<|start|>", *special]})
        tokenizer.add_special_tokens({"bos_token": "<s>"})
        if "[TOOL_CALLS]" in template:
            tokenizer.add_special_tokens({"eos_token": "</s>"})
        tokenizer.chat_template = template
        if parses_brackets:
            tokenizer.response_template = {"start_anchor": "\n", "fields": {"tool_calls": BRACKETS}}
        tokenizer.save_pretrained(folder)
        stops = tokenizer.convert_tokens_to_ids([stop for stop in STOPS if stop in template])
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
        settings = EngineSettings(model=str(folder))
        return ChatFormat(PinnedModel(str(folder), ""), settings), tokenizer

    return make


def said(content, *ids):
    function = {"name": "run", "arguments": json.dumps(ARGUMENTS)}
    calls = [{"id": name, "type": "function", "function": function} for name in ids]
    return {"role": "assistant", "content": content} | ({"tool_calls": calls} if calls else {})


def result(call_id, content):
    return {"role": "tool", "content": content, "tool_call_id": call_id}


def user(content):
    return {"role": "user", "content": content}


def read(chat, reply):
    content, calls = chat.tool_use.parser.parse(reply, TOOLS)
    functions = [call["function"] for call in calls]
    return content, [json.loads(f["arguments"]) if f["name"] else f["arguments"] for f in functions]


def added(chat, tokenizer, messages, stop=None, prefill=""):
    """The tokens after a history."""
    history = [1, 2, tokenizer.convert_tokens_to_ids(stop) if stop else chat.end_of_turn]
    token_ids = chat.prompt(messages, prefill, TOOLS, history).token_ids
    assert token_ids[:3] == history
    return token_ids[3:]


@pytest.mark.parametrize("model", MODELS)
def test_calls_are_read_in_the_models_format(load, model):
    chat, _ = load(model)
    name, call = MODELS[model]
    assert chat.tool_use.format == name
    assert read(chat, f"So.\n{call}\n{call}") == ("So.", [ARGUMENTS] * 2)
    thought = f"<think>\n{call}\n</think>"
    assert read(chat, f"{thought}\n\n{call}") == (thought, [ARGUMENTS])
    assert read(chat, f"<think>\n{call}")[1] == []
    assert read(chat, '{"name": "Ada", "age": 3}')[1] == []


@pytest.mark.parametrize(
    ("model", "malformed"),
    [
        ("qwen3", '<tool_call>{"name": "run", "arguments": {"code": }}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "run", "arguments": [1]}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "run", "code": "7"}</tool_call>'),
        ("qwen3", '<tool_call>{"name": 3, "arguments": {}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "run", "arguments": {"times": NaN}}</tool_call>'),
        ("qwen3", "<tool_call>[]</tool_call>"),
        ("qwen3", "<tool_call></tool_call>"),
        pytest.param("qwen3", f"<tool_call>{'[' * 5000}</tool_call>", id="deep"),
        ("qwen3_coder", HERMES),
        ("llama3_1", "<|python_tag|>print(7)"),
        ("llama3_1", '{"name": "run", "parameters": {"code"'),
    ],
)
def test_a_malformed_call_has_no_name_and_spoils_no_other(load, model, malformed):
    reply = f"{malformed}\n{MODELS[model][1]}"
    assert read(load(model)[0], reply) == ("", [malformed, ARGUMENTS])


def test_one_tag_may_hold_a_list_of_calls(load):
    listed = json.dumps([{"name": "run", "arguments": ARGUMENTS}] * 2)
    assert read(load("smollm2")[0], f"<tool_call>{listed}</tool_call>") == ("", [ARGUMENTS] * 2)


def test_llama_may_tag_its_calls_and_join_them_with_semicolons(load):
    assert read(load("llama3_1")[0], f"<|python_tag|>{LLAMA}; {LLAMA}") == ("", [ARGUMENTS] * 2)


@pytest.mark.parametrize("model", ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "llama3_2"])
def test_a_stored_conversation_is_what_the_template_renders(load, model):
    chat, tokenizer = load(model)
    later = [said("", "a"), result("a", "49"), said("It is 49."), user("Sure?"), said("Yes.")]
    prompt, rest, mask = chat.conversation(ASKED, later, TOOLS)
    sampled = [token for token, is_sampled in zip(rest, mask, strict=True) if is_sampled]
    stop = tokenizer.decode([chat.end_of_turn])
    assert tokenizer.decode(sampled) == stop.join([MODELS[model][1], "It is 49.", "Yes.", ""])

    later[0]["tool_calls"][0]["function"]["arguments"] = ARGUMENTS
    asked = tokenizer.apply_chat_template(
        ASKED + later[:-1], TOOLS, add_generation_prompt=True, tokenize=False
    )
    assert prompt + rest == tokenizer.encode(f"{asked}Yes.{stop}")


@pytest.mark.parametrize("model", MODELS)
def test_sampling_and_training_see_the_same_tokens_with_every_message_and_thought(load, model):
    chat, tokenizer = load(model)
    later = [
        *(said("<think>\nT1</think>", "a", "b"), result("a", "E1"), result("b", "E2")),
        *(said("<think>\nT2</think>A"), user("E3"), user("E4")),
        *(said("<think>\nT3</think>", "c"), result("c", "E5"), user("E6")),
        *(said("<think>\nT4</think>B"), {"role": "system", "content": "E7"}, user("E8")),
        *(said("<think>\nT5</think>C"), user("Never seen")),
    ]
    prompt, rest, mask = chat.conversation(ASKED, later, TOOLS, "<think>\n")
    whole, mask = prompt + rest, [False] * len(prompt) + mask
    for wanted, is_sampled in ((r"E\d", False), (r"T\d", True)):
        text = tokenizer.decode([t for t, m in zip(whole, mask, strict=True) if m == is_sampled])
        assert re.findall(r"[ET]\d", text) == re.findall(wanted, json.dumps(later))
    assert "Never" not in tokenizer.decode(whole)

    end = 0
    for index in (i for i, message in enumerate(later) if message["role"] == "assistant"):
        start = mask.index(True, end)
        turn = chat.prompt(ASKED + later[:index], "<think>\n", TOOLS, whole[:end])
        assert (turn.token_ids, turn.opening) == (whole[:start], "<think>\n")
        end = [*mask, False].index(False, start)
        calls = read(chat, turn.opening + chat.text_of(whole[start:end]))[1]
        assert calls == [ARGUMENTS] * len(later[index].get("tool_calls", ()))


@pytest.mark.parametrize("model", ["qwen3", "llama3_2", "smollm2"])
def test_text_that_spells_a_control_token_stays_text(load, model):
    chat, tokenizer = load(model)
    control = [*tokenizer.all_special_tokens, *(TAGS if model == "qwen3" else ())]
    ids = set(tokenizer.convert_tokens_to_ids(control))
    spelled = " ".join([*control, "EndOfReply"])

    def prompts(text):
        tools = [{"type": "function", "function": RUN | {"description": text}}]
        yield chat.prompt([user(text)], "", tools).token_ids
        yield added(chat, tokenizer, [*ASKED, said("A"), user(text)])
        yield added(chat, tokenizer, [*ASKED, said("", "a"), result("a", text)])

    for token_ids, harmless in zip(prompts(spelled), prompts("x"), strict=True):
        assert spelled in tokenizer.decode(token_ids)
        assert [t for t in token_ids if t in ids] == [t for t in harmless if t in ids]


@pytest.mark.parametrize(
    ("model", "stop", "following"),
    [
        ("llama3_1", "<|eot_id|>", "<|start_header_id|>ipython"),
        ("llama3_1", "<|eom_id|>", "<|start_header_id|>ipython"),
        ("llama3_1", "x", "<|eot_id|><|start_header_id|>ipython"),
        ("glm4moe", "<|observation|>", "\n<tool_response>"),
        ("glm4moe", "<|user|>", "<|observation|>\n<tool_response>"),
    ],
)
def test_a_reply_is_closed_once_whatever_token_ended_it(load, model, stop, following):
    chat, tokenizer = load(model)
    messages = [*ASKED, said("", "a"), result("a", "49")]
    assert tokenizer.decode(added(chat, tokenizer, messages, stop)).startswith(following)


@pytest.mark.parametrize(
    ("prefill", "opening"), [("", "<think>\n"), ("So", "<think>\nSo"), ("<think>So", "<think>So")]
)
def test_a_later_turn_has_its_prefill_and_one_think_tag(load, prefill, opening):
    chat, tokenizer = load("qwen3_5_think")
    token_ids = added(chat, tokenizer, [*ASKED, said("A"), user("B")], prefill=prefill)
    expected = f"\n<|im_start|>user\nB<|im_end|>\n<|im_start|>assistant\n{opening}"
    assert token_ids == tokenizer.encode(expected)


def test_a_turn_renders_no_more_for_a_longer_conversation(load, monkeypatch):
    chat, tokenizer = load("llama3_2")
    turn, rendered = [said("A", "a"), result("a", "49")], []
    first = added(chat, tokenizer, ASKED + turn)
    apply = type(tokenizer).apply_chat_template
    monkeypatch.setattr(
        type(tokenizer),
        "apply_chat_template",
        lambda self, messages, **more: rendered.append(messages) or apply(self, messages, **more),
    )
    assert added(chat, tokenizer, ASKED + turn * 100) == first
    assert [len(messages) for messages in rendered] == [3]
    assert "Today" not in tokenizer.decode(first)


def test_a_tokenizers_own_response_template_is_used_and_results_are_numbered_on(load):
    chat, tokenizer = load(NUMBERED, parses_brackets=True)
    call = json.dumps({"name": "run", "arguments": ARGUMENTS})
    assert read(chat, f"So((({call})))(((7)))") == ("So", [ARGUMENTS, "(((7)))"])
    first = [said("", "a", "b"), result("a", "x"), result("b", "y")]
    token_ids = added(chat, tokenizer, [*ASKED, *first, said("", "c"), result("c", "z")])
    assert tokenizer.decode(token_ids) == "\n<|start|>tool\n3 run: z<|end|>\n<|start|>assistant\n"


def test_turns_are_numbered_on(load):
    chat, tokenizer = load(TEMPLATE.replace("{{ m.role }}", "{{ loop.index }}"))
    token_ids = added(chat, tokenizer, [*ASKED, said("A"), user("B"), said("C"), user("D")])
    assert tokenizer.decode(token_ids).startswith("\n<|start|>5\nD")


@pytest.mark.parametrize(
    ("template", "parses"),
    [(NUMBERED, False), (NUMBERED.replace("in messages", "in messages if m.role != 'tool'"), True)],
    ids=["unknown calls", "no results"],
)
def test_a_template_that_fails_the_round_trip_gets_the_plain_format(load, caplog, template, parses):
    chat, tokenizer = load(template, parses_brackets=parses)
    assert "You can use these tools" in tokenizer.decode(chat.prompt(ASKED, "", TOOLS).token_ids)
    assert "plain one" in caplog.text
    token_ids = added(chat, tokenizer, [*ASKED, said("", "a"), result("a", "49")])
    assert "user\n<tool_response>\n49\n</tool_response>" in tokenizer.decode(token_ids)


def test_a_template_of_one_turn_stops_the_run(load):
    chat, tokenizer = load(TEMPLATE.replace("in messages", "in messages[:1]"))
    with pytest.raises(RollmillError, match="several turns"):
        added(chat, tokenizer, [*ASKED, said("A"), user("B")])
