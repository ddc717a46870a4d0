import pytest

from rollmill.pipeline.models.chat_format import ChatFormat
from rollmill.pipeline.models.identity import resolve_model
from rollmill.pipeline.recipe.engine import EngineSettings
from support.tiny_models import TEMPLATE, make_model, make_tokenizer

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
    said = {"role": "assistant", "content": "<answer>3</answer>"}
    prompt, reply, mask = chat().conversation(HELLO, [said], prefill="<answer>")
    assert mask == [True] * len(reply)
    assert prompt == chat().prompt(HELLO, "<answer>").token_ids
    assert make_tokenizer().decode(reply) == "3</answer><|end|>"


def test_a_turn_may_end_with_a_token_of_any_name(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|END_OF_TURN|>"]})
    tokenizer.chat_template = TEMPLATE.replace("<|end|>", "<|END_OF_TURN|>")
    model = str(make_model(tmp_path, tokenizer=tokenizer))
    chat = ChatFormat(resolve_model(model, None), EngineSettings(model=model))
    _, reply, _ = chat.conversation(HELLO, [{"role": "assistant", "content": "3"}])
    assert tokenizer.decode(reply) == "3<|END_OF_TURN|>"


def test_a_reply_keeps_its_special_tokens_but_not_the_stop_token(chat):
    tokens = make_tokenizer().encode("<think>a , b</think><|start|><|end|>")
    assert chat().text_of(tokens) == "<think>a , b</think><|start|>"


def test_template_arguments_reach_the_template(chat):
    form = chat(chat_template="{{ mood }}" + TEMPLATE, chat_template_kwargs={"mood": "calm"})
    assert make_tokenizer().decode(form.prompt(HELLO, "").token_ids) == "calm" + TURN
