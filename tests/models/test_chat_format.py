import random

import pytest

from rollmill.pipeline.models.chat_format import ChatFormat
from rollmill.pipeline.models.identity import resolve_model
from rollmill.pipeline.recipe.engine import EngineSettings
from support.tiny_models import TEMPLATE, make_tokenizer

HELLO = [{"role": "user", "content": "hi"}]
TURN = "<|start|>user\nhi<|end|>\n<|start|>assistant\n"
THINKING = TEMPLATE.replace("assistant\n{% endif %}", "assistant\n<think>{{ '\\n' }}{% endif %}")


@pytest.fixture
def chat(tiny_model):
    def make(**settings):
        model = str(tiny_model())
        return ChatFormat(resolve_model(model, None), EngineSettings(model=model, **settings))

    return make


@pytest.mark.parametrize(
    ("template", "prefill", "opening"),
    [
        (TEMPLATE, "", ""),
        (TEMPLATE, "<answer>", "<answer>"),
        (THINKING, "", "<think>\n"),
        (THINKING, "<think>", "<think>\n"),
        (THINKING, "<think>Well", "<think>Well"),
        (THINKING, "Well", "<think>\nWell"),
    ],
)
def test_the_reply_is_left_open_with_one_think_tag_at_most(chat, template, prefill, opening):
    prompt = chat(chat_template=template).prompt(HELLO, prefill)
    assert prompt.opening == opening
    assert make_tokenizer().decode(prompt.token_ids) == TURN + opening


def test_sft_trains_on_neither_prompt_nor_prefill_and_ends_the_turn(chat):
    prompt, reply = chat().example(HELLO, "<answer>3</answer>", "<answer>")
    assert prompt == chat().prompt(HELLO, "<answer>").token_ids
    assert make_tokenizer().decode(reply) == "3</answer><|end|>"


def test_a_long_reply_is_decoded_as_transformers_decodes_it(chat):
    tokenizer, rng = make_tokenizer(), random.Random(0)
    tokens = [*rng.choices(range(len(tokenizer)), k=3000), 65]
    expected = tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
    assert "<|start|>" in expected and chat().text_of(tokens) == expected


def test_a_tokenizer_that_decodes_in_its_own_way_keeps_it(chat, monkeypatch):
    class Own(type(make_tokenizer())):
        def _decode(self, *_, **__):
            return "its own"

    (tokenizer := make_tokenizer()).__class__ = Own
    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", lambda *_, **__: tokenizer)
    assert chat().text_of([65] * 3000) == "its own"


def test_template_arguments_reach_the_template(chat):
    form = chat(chat_template="{{ mood }}" + TEMPLATE, chat_template_kwargs={"mood": "calm"})
    assert make_tokenizer().decode(form.prompt(HELLO, "").token_ids) == "calm" + TURN
