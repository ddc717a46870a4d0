"""Tasks that are spread over several columns."""

import csv
import json
import logging

import pytest

from rollmill.pipeline.envs.registry import environment_class
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.scoring.verdict import Reply
from support.paths import shared_data

BOX = "\n\nPut your final answer in \\boxed{}."
ASK = "\n\nAnswer with the letter of the right option."
Q, CITIES = "Capital of France?", ["Rome", "Paris", "Oslo", "Bern"]
LISTED = f"{Q}\n\nA. Rome\nB. Paris\nC. Oslo\nD. Bern"
WORKED = "Two and two make four, as fingers show."


@pytest.fixture
def load(tmp_path):
    made = []

    def make(*rows, name="math", suffix=".jsonl", **source):
        path = tmp_path / f"tasks{suffix}"
        if suffix == ".csv":
            with path.open("w", newline="") as file:
                table = csv.DictWriter(file, list(rows[0]))
                table.writeheader()
                for row in rows:
                    table.writerow({k: as_cell(v) for k, v in row.items()})
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        kind = environment_class(name)
        settings = {"name": name, "tasks": {"path": str(path), **source}}
        if name == "rewards":
            (tmp_path / "own.py").write_text("def one(completion):\n    return 1\n")
            settings["rewards"] = [{"function": f"{tmp_path}/own.py:one"}]
        made.append(kind(kind.Settings(**settings)))
        make.env = made[-1]
        return made[-1].read_tasks(made[-1].source())

    yield make
    for env in made:
        env.close()


def as_cell(value):
    return json.dumps(value) if isinstance(value, list | dict) else value


def text(task):
    return task.prompt[-1]["content"].removesuffix(BOX)


def spread(*names):
    return dict(zip(names, CITIES, strict=True))


PARTS = [
    ({"Body": "Ann has 3.", "Question": "How many?", "Equation": "3"}, "Ann has 3.\n\nHow many?"),
    ({"question": "How many?", "passage": ["One.", "Two."]}, "One.\n\nTwo.\n\nHow many?"),
    ({"instruction": "Multiply by 2.", "input": 2}, "Multiply by 2.\n\n2"),
    ({"instruction": "Count.", "context": "a b", "output": "Two."}, "Count.\n\na b"),
    ({"instruction": "Be exact.", "context": "a b", "problem": "Sum?"}, "Be exact.\n\na b\n\nSum?"),
    ({"instruction": "Add.", "input": "1, 2", "text": "### Add. 1, 2 ### 3"}, "Add.\n\n1, 2"),
    ({"prompt": "Read: a b. Sum?", "context": "a b", "question": "Sum?"}, "Read: a b. Sum?"),
    ({"question": "Sum?", "context": " ", "solution": WORKED, "query": "SELECT 3"}, "Sum?"),
    ({"question": "Roots?", "a": 1, "b": 2, "c": 3}, "Roots?"),
    ({"question": "Sum?", "choices": [], "images": []}, "Sum?"),
]


@pytest.mark.parametrize("name", ["math", "rewards", "philosophy", "letter-counting"])
@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_every_environment_sends_every_part(load, name, suffix):
    for row, whole in PARTS:
        [task] = load(row | {"system": "Be brief.", "answer": 3}, name=name, suffix=suffix)
        assert task.prompt[0] == {"role": "system", "content": "Be brief."}
        assert text(task).partition("\nReply with only")[0] == whole


def test_a_programming_task_gets_its_system_prompt_and_context(load):
    stub = {"prompt": "def f():\n    'One.'\n", "entry_point": "f", "system": "Be brief."}
    [task] = load(stub | {"test": "def check(f):\n    assert f()"}, name="code")
    assert [turn["role"] for turn in task.prompt] == ["system", "user"]
    [task] = load({"context": "n < 5", "text": "Add.", "test_list": ["assert f(1)"]}, name="code")
    assert text(task).startswith("n < 5\n\nAdd.")


MULTIPLE_CHOICE = {
    "mmlu": {"question": Q, "choices": CITIES, "answer": 1},
    "mmlu-pro": {"question": Q, "options": CITIES, "answer": "B", "cot_content": "It is Paris."},
    "text": {"question": Q, "options": CITIES, "answer": "paris"},
    "arc": {"question": Q, "choices": {"text": CITIES, "label": [*"ABCD"]}, "answerKey": "B"},
    "arc, numbered": {
        "question": Q,
        "choices": {"text": CITIES, "label": [*"1234"]},
        "answerKey": "2",
    },
    "arc, as released": {
        "question": {
            "stem": Q,
            "choices": [{"label": k, "text": v} for k, v in spread(*"ABCD").items()],
        },
        "answerKey": "B",
    },
    "medqa": {"question": Q, "options": spread(*"ABCD"), "answer": "Paris", "answer_idx": "B"},
    "aqua": {"question": Q, "options": ["A)Rome", "B)Paris", "C)Oslo", "D)Bern"], "correct": "B"},
    "mathqa": {
        "Problem": Q,
        "options": "a ) Rome , b ) Paris , c ) Oslo , d ) Bern",
        "correct": "b",
    },
    "one cell": {"question": Q, "options": "A. Rome B. Paris C. Oslo D. Bern", "answer": "(B)"},
    "numpy": {"question": Q, "choices": "['Rome' \"Paris\"\n 'Oslo' 'Bern']", "answer": "B"},
    "bars": {"question": Q, "options": "Rome | Paris | Oslo | Bern", "answer": "B) Paris"},
    "numbered": {"question": Q, "options": "1. Rome\n2. Paris\n3. Oslo\n4. Bern", "answer": 2},
    "columns": {"input": Q, **spread(*"ABCD"), "target": "B"},
    "named columns": {"Question": Q, **spread(*(f"Option {k}" for k in "ABCD")), "Answer": "B"},
    "numbered columns": {"question": Q, **spread(*(f"option{n}" for n in "1234")), "label": "B"},
    "agieval": {"query": Q, "choices": CITIES, "gold": ["B"]},
}


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize("shape", MULTIPLE_CHOICE)
def test_each_shape_of_multiple_choice_gives_the_same_task(load, shape, suffix):
    [task] = load(MULTIPLE_CHOICE[shape], suffix=suffix)
    assert (text(task), task.answer) == (LISTED + ASK, "B")


def test_options_reach_reward_functions_and_judged_tasks(load):
    row = MULTIPLE_CHOICE["mmlu"]
    [task] = load(row, name="rewards")
    assert (text(task), task.answer, task.metadata["choices"]) == (LISTED + ASK, "B", CITIES)
    assert load(row | {"answer": "DB"}, name="rewards")[0].answer == "B, D"
    assert text(load(row, name="philosophy")[0]) == LISTED


@pytest.mark.parametrize(
    "shape",
    [
        lambda right, wrong: {"correct_answer": right, "distractor1": wrong, "support": WORKED},
        lambda right, wrong: {"Correct Answer": right, "Incorrect Answer 1": wrong},
        lambda right, wrong: {"mc1_targets": {"choices": [right, wrong], "labels": [1, 0]}},
        lambda right, wrong: {"target_scores": {right: 1, wrong: 0}},
    ],
)
def test_a_right_option_that_always_comes_first_is_shuffled(load, shape):
    tasks = load(*({"question": Q} | shape(f"right {n}", f"wrong {n}") for n in range(20)))
    assert {task.answer for task in tasks} == {"A", "B"}
    assert all(f"{task.answer}. right" in text(task) and WORKED not in text(task) for task in tasks)


def indexed(golds, options=CITIES, column="options"):
    return [{"question": f"{n}?", column: options, "answer": gold} for n, gold in enumerate(golds)]


@pytest.mark.parametrize(
    ("rows", "source", "letters"),
    [
        (indexed([1, 2, 0]), {}, "BCA"),
        (indexed([1, 2, 4], column="choices"), {}, "ABD"),
        (indexed(["1.0", "4.0"]), {}, "AD"),
        (indexed([1, 2]), {"choice_answer": "index1"}, "AB"),
        (indexed([1], ["4", "3", "2", "1"]) + indexed([0]), {}, "BA"),
        (indexed([1], ["4", "3", "2", "1"]) + indexed(["Paris"]), {}, "DB"),
        (indexed([1, 30], ["30", "3", "2", "1"]), {}, "DA"),
        (indexed(["A", "C"], ["B", "A", "AB"]), {}, "AC"),
        (indexed(["A", "AB"], ["B", "A", "AB"]), {}, "BC"),
        ([{"goal": "Dry?", "sol1": "Sun", "sol2": "Rain", "label": n} for n in (1, 0)], {}, "BA"),
        ([{"sentence": "_?", "option1": "x", "option2": "y", "answer": n} for n in "12"], {}, "AB"),
    ],
)
def test_the_whole_file_decides_what_an_answer_means(load, rows, source, letters):
    assert "".join(task.answer for task in load(*rows, **source)) == letters


CHAT = [{"role": "user", "content": "Sum?"}]
PLAIN = {"question": "Sum?", "answer": 4}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (indexed([1, 2]), "'answer' is '1'.*'Paris'.*'Rome'.*`choice_answer` to index0 or index1"),
        (indexed([1, 2] * 5, column="choices"), "`choice_answer`"),
        (indexed([1], ["4", "3", "2", "1"], "choices"), "`choice_answer` to text or index0"),
        (indexed([0, 0, 4]), "line 3: .*each an index from 0"),
        (indexed(["Lyon"]), "no letter, text or index of the options in 'options'"),
        (indexed([-1]), "no letter, text or index"),
        (indexed(["A, C"]), "options A, C are all right"),
        (indexed(["A"], "Rome, Paris"), "'options' is no list of options"),
        (indexed(["A"], ["Rome", None]), "empty or not text"),
        ([{"question": Q, **spread(*"ABCD"), "B": "", "answer": "C"}], "before 'C' is empty"),
        ([{"question": Q, **spread(*"ABCD"), "A": "", "answer": "C"}], "before 'B' is empty"),
        ([PLAIN | {"text": "2 and 2"}], "'question' and 'text'.*columns.context=text"),
        ([PLAIN | {"prompt": "Solve it."}], "'prompt' and 'question'"),
        ([PLAIN | {"context": f"So: {WORKED}", "solution": WORKED}], "'context'.*the solution"),
        ([PLAIN | {"input": "2 + 2 is \\boxed{4}"}], "'input'.*the solution"),
        ([{"text": "Sum? 2 + 2 = 4\n#### 4", "answer": 4}], "'text'.*the solution"),
        ([PLAIN | {"context": {"title": ["a"]}}], "'context' is not text.*ignore_columns"),
        ([PLAIN | {"image": "a.png"}], "'image' cannot reach the model"),
        ([{"prompt": CHAT, "context": "2 and 2", "answer": 4}], "'context'.*conversation"),
        ([{"question": "Sum?", "terms": f"{n} 1", "answer": n} for n in range(3)], "sent: 'terms'"),
        ([{"messages": [CHAT[0] | {"name": "Ann"}], "answer": 4}], "turn 1 has `name`"),
        ([{"prompt": [*CHAT, {"role": "assistant", "tool_calls": [{}]}]}], "2 has `tool_calls`"),
    ],
)
def test_a_doubtful_reading_is_refused_by_name(load, rows, message):
    with pytest.raises(InputError, match=message):
        load(*rows)


@pytest.mark.parametrize(
    ("row", "source", "whole"),
    [
        ({"text": "2 and 2"}, {"columns": {"context": "text"}}, "2 and 2\n\nSum?"),
        ({"text": "2 and 2"}, {"columns": {"prompt": "question"}}, "Sum?"),
        ({"prompt": "Solve it."}, {"columns": {"context": "prompt"}}, "Solve it.\n\nSum?"),
        ({"terms": "2 and 2"}, {"columns": {"input": "terms"}}, "Sum?\n\n2 and 2"),
        ({"context": "\\boxed{4}"}, {"ignore_columns": ["Context"]}, "Sum?"),
        ({"context": "\\boxed{4}"}, {"columns": {"context": "context"}}, "\\boxed{4}\n\nSum?"),
        ({"body": "It is \\boxed{5}"}, {"columns": {"answer": "body"}}, "Sum?"),
        ({"picks": [3, 4]}, {"columns": {"choices": "picks"}}, f"Sum?\n\nA. 3\nB. 4{ASK}"),
    ],
)
def test_the_named_setting_settles_it(load, row, source, whole):
    assert text(load(PLAIN | row, **source)[0]) == whole


def test_a_mistyped_column_to_ignore_is_refused(load):
    with pytest.raises(InputError, match="no column 'contxt'"):
        load(PLAIN | {"context": "Secret."}, ignore_columns=["contxt"])


@pytest.mark.parametrize("name", ["math", "rewards"])
def test_a_conversations_own_answer_is_not_sent(load, name):
    answer = {"role": "assistant", "content": WORKED, "reasoning_content": "Hm."}
    [task] = load({"messages": [*CHAT, answer], "answer": 4}, name=name)
    assert (len(task.prompt), text(task)) == (1, "Sum?")


def test_a_task_that_was_whole_in_one_column_keeps_its_hash(load):
    def hashed(prompt, answer):
        return stable_hash(stable_hash(prompt), answer, None, None, None)

    inline = f"{Q} (A) Rome (B) Paris (C) Oslo (D) Bern"
    [task] = load({"question": inline, "choices": CITIES, "answer": "(B)"})
    assert task.content_hash == hashed([{"role": "user", "content": inline + BOX}], "(B)")
    turns = [{"role": "developer", "content": ""}, {"role": "user", "content": " a\r\nb "}]
    assert load({"prompt": turns}, name="rewards")[0].content_hash == hashed(turns, None)
    numbered = {"prompt": "Which?\r\n1) x\r\n2) y", "options": ["x", "y"], "answer": 2}
    [task] = load(numbered, name="rewards")
    assert task.content_hash == hashed([{"role": "user", "content": numbered["prompt"]}], "2")


def test_unused_columns_are_named_and_kept(load, caplog):
    with caplog.at_level(logging.INFO, "rollmill"):
        [task] = load(PLAIN | {"id": 1, "context": "2, 2", "query": "SELECT 4", "hint": "Add."})
    assert caplog.messages[-1].endswith("not used: 'query', 'hint'")
    assert (task.metadata["query"], task.metadata["hint"]) == ("SELECT 4", "Add.")


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Half?", "options": ["0.25", "0.5", "2"], "answer": "B"},
        {"input": "Half?\nOptions:\n(A) 0.25\n(B) 0.5\n(C) 2", "target": "(B)"},
        {"question": "Simplify 2/4.", "options": ["0.25", "\\frac{1}{2}", "2"], "answer": "B"},
        {"problem": "Half? (A) 0.25 (B) 0.5 (C) 2", "answer": "0.5"},
    ],
)
def test_an_option_counts_by_letter_text_or_value(load, row):
    [task] = load(row)
    replies = ["**B**", "0.5", "\\boxed{.50}", "\\boxed{2}", "B or C", "\\boxed{0.5, 1}"]
    assert [load.env.score(task, Reply(reply)).reward for reply in replies] == [1] * 3 + [-1] * 3


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        (CHAT[0] | {"name": "Ann"}, "`name`"),
        ({"role": "assistant", "content": "", "tool_calls": [{}]}, "`tool_calls`"),
        ({"role": "user", "content": [{"type": "text", "text": "Sum?"}]}, "not text"),
        ("Sum?", "the message 'Sum"),
    ],
)
def test_an_environments_message_that_cannot_be_stored_is_refused(message, fault):
    with pytest.raises(InputError, match=fault):
        Task([message])
    with pytest.raises(InputError, match=fault):
        Task(CHAT, primed_prompt=[message])


def test_the_shared_shapes_are_read_whole(load):
    rows = list(map(json.loads, shared_data("split-questions.jsonl").read_text().splitlines()))
    replies = ["\\boxed{9}", "C) 29", "**B**", "12", "#### 42", "\\boxed{18}", "\\boxed{42}"]
    for row, reply in zip(rows, replies, strict=True):
        [task] = load(row)
        sent = " ".join(turn["content"] for turn in task.prompt)
        parts = row.keys() - {"answer", "correct", "choices", "options"}
        assert all(row[name] in sent for name in parts)
        assert load.env.score(task, Reply(reply)).correct, row
