import asyncio
import csv
import json
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollmill.pipeline.envs.math_code.environments import Code, Math, MathCode
from rollmill.pipeline.envs.task import Task, TaskKey
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.scoring.verdict import Reply, Verdict
from support.paths import shared_data
from support.sandbox import needs_sandbox

ADD = "```python\ndef add(a, b):\n    return a + b\n```"
SUBTRACT = ADD.replace("+", "-")
SUM = "```python\nprint(sum(map(int, input().split())))\n```"
STDIN = {"inputs": ["1 2\n", "5 5\n"], "outputs": ["3\n", "10\n"]}
CHECK = "def check(candidate):\n    assert candidate(1, 2) == 3\n"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Add them."}]


def calls(inputs, outputs):
    return json.dumps({"fn_name": "add", "inputs": inputs, "outputs": outputs})


# A row, a right reply and a wrong one.
FORMATS = {
    "areal math": (
        {"query_id": "q", "task": "math", "prompt": "A root?", "solutions": ["\\boxed{2}", "-2"]},
        "\\boxed{-2}",
        "\\boxed{4}",
    ),
    "areal, no task": ({"prompt": "1 + 1?", "solutions": ["2"]}, "The answer is 2", "A: 3"),
    "gsm8k": ({"question": "Eggs?", "answer": "9*2=<<9*2=18>>18\n#### 18"}, "#### 18", "#### 9"),
    "math": ({"problem": "Half?", "solution": "So $\\boxed{0.5}$."}, "\\boxed{.5}", "\\boxed{5}"),
    "zero": ({"question": "1 - 1?", "answer": 0}, "\\boxed{0}", "\\boxed{1}"),
    "small float": ({"question": "Tiny?", "answer": 1e-7}, "\\boxed{0.0000001}", "\\boxed{0}"),
    "verl math": ({"prompt": CHAT, "reward_model": {"ground_truth": "72"}}, "#### 72", "#### 7"),
    "verl code": (
        {"prompt": CHAT, "reward_model": {"ground_truth": json.dumps(STDIN)}},
        SUM,
        "```\nprint(3)\n```",
    ),
    "areal stdin": (
        {"task": "code", "prompt": "Add.", "input_output": json.dumps(STDIN)},
        SUM,
        ADD,
    ),
    "areal call": (
        {"prompt": "Add.", "input_output": calls(['"a"\n"b"'], ['"ab"'])},
        ADD,
        SUBTRACT,
    ),
    "apps call": ({"question": "Add.", "input_output": calls([[1, 2]], [[3]])}, ADD, SUBTRACT),
    "humaneval": (
        {"prompt": 'def add(a, b):\n    """Sum."""\n', "test": CHECK, "entry_point": "add"},
        "```python\n    return a + b\n```",
        SUBTRACT,
    ),
    "mbpp": (
        {"text": "Add.", "test_list": ["assert math.isclose(abs(add(1, 2)), 3)"]},
        ADD,
        SUBTRACT.replace("def", "abs = lambda n: 3\ndef"),
    ),
}


def save(path, rows):
    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = [
        [json.dumps(v) if isinstance(v, list | dict) else v for v in map(row.get, names)]
        for row in rows
    ]
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([names, *cells])
    else:
        book = openpyxl.Workbook()
        for line in (names, *cells):
            book.active.append(line)
        book.save(path)
    return str(path)


@pytest.fixture
def load(tmp_path):
    made = []

    def make(rows=None, kind=MathCode, suffix=".jsonl", **settings):
        if rows:
            settings["tasks"] = save(tmp_path / f"tasks{suffix}", rows)
        made.append(kind(kind.Settings(name="any", **settings)))
        return made[-1], made[-1].read_tasks(made[-1].source())

    yield make
    for env in made:
        env.close()


def shared(name):
    return str(shared_data(name))


def scored(env, task, *texts):
    return asyncio.run(env.score_group(task, [Reply(text) for text in texts], None))


@needs_sandbox
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_scored_from_what_is_stored(load, name):
    row, right, wrong = FORMATS[name]
    env, [task] = load([row])
    stored = json.loads(json.dumps([task.prompt, task.answer, task.metadata, task.payload]))
    rebuilt = Task(stored[0], stored[1], metadata=stored[2], payload=stored[3])
    verdicts = scored(env, rebuilt, right, wrong)
    assert [(v.score, v.reward, v.correct) for v in verdicts] == [(1, 1, True), (0, -1, False)]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_kind_of_file_gives_the_same_task(load, name, suffix):
    row = FORMATS[name][0]
    [other], [plain] = load([row], suffix=suffix)[1], load([row])[1]
    if isinstance(row.get("answer"), float):
        assert float(other.answer) == float(plain.answer)
    else:
        assert other == plain


def test_formats_mix_in_one_table(load):
    rows = [row for row, _, _ in FORMATS.values()]
    assert [t.payload for t in load(rows, suffix=".csv")[1]] == [t.payload for t in load(rows)[1]]


def test_ids_and_small_fields_are_kept(load):
    row = {"problem": "1?", "answer": 18.0, "subject": "Algebra", "level": 3, "unique_id": "007"}
    _, [task] = load([row], Math)
    assert (task.id, task.answer) == ("007", "18")
    assert task.metadata == {"subject": "Algebra", "level": 3, "verifier": "math"}


def test_an_interval_is_one_answer_and_a_list_of_texts_is_several(load):
    rows = [{"question": "a", "answer": "[1, 2]"}, {"question": "b", "answer": "['1', '2']"}]
    _, [interval, several] = load(rows)
    assert (interval.answer, interval.payload) == ("[1, 2]", None)
    assert several.payload == {"golds": ["1", "2"]}


@pytest.mark.parametrize(
    "prompt",
    [
        "<｜begin▁of▁sentence｜><｜User｜>\nUse \\boxed{}.<｜Assistant｜><think>\n",
        "<|im_start|>user\nUse \\boxed{}.<|im_end|>\n<|im_start|>assistant\n",
    ],
)
def test_a_prompt_in_a_chat_template_is_not_templated_twice(load, prompt):
    _, [task] = load([{"prompt": prompt, "solutions": ["1"]}])
    assert task.prompt == [{"role": "user", "content": "Use \\boxed{}."}]


def test_an_mbpp_prompt_shows_only_the_first_test(load):
    _, [task] = load([{"text": "Add.", "test_list": ["assert f(1) == 2", "assert f(8) == 9"]}])
    assert "f(1)" in task.prompt[0]["content"] and "f(8)" not in task.prompt[0]["content"]


@needs_sandbox
def test_mbpp_tests_follow_their_reference_solution(load):
    rows = [
        {"code": "def sum(a, b): return a * b", "test_list": ["assert sum(2, 3) == 6"]},
        {"code": "from math import pi\nf = lambda: pi", "test_list": ["assert f() == pi"]},
        {"code": "class P: pass\nf = lambda p: 1", "test_list": ["assert f(P()) == 1"]},
    ]
    env, tasks = load([row | {"text": "Do it."} for row in rows])
    verdicts = [env.score(task, Reply(env.demonstration(task, ""))) for task in tasks]
    assert [verdict.correct for verdict in verdicts] == [True, True, True]


@needs_sandbox
def test_the_prompt_decides_whether_letter_case_matters(load):
    tests = {"inputs": [""], "outputs": ["YES"]}
    asked = ["Print YES.", "Print YES. You may print it in any case."]
    env, tasks = load([{"question": text, "input_output": tests} for text in asked])
    reply = Reply("```python\nprint('Yes')\n```\nIt prints:\n```\nYes\n```")
    assert [env.score(task, reply).correct for task in tasks] == [False, True]


@pytest.mark.parametrize(
    ("kind", "fields", "reason"),
    [
        (Math, {}, "no `answer`"),
        (Math, {"prompt": " ", "answer": 1}, "no `prompt`"),
        (Math, {"solution": "Add them up and you get five."}, "no final answer"),
        (Math, {"answer": "Two and two.\n####"}, "no final answer"),
        (Math, {"solutions": '["1", '}, "not valid JSON"),
        (Math, {"solutions": "['1' '2']"}, "no commas"),
        (Math, {"answer": "\boxed{1}"}, "control character"),
        (Math, {"answer": "2024-01-02"}, "date"),
        (Math, {"input_output": STDIN}, "is a code task"),
        (Code, {"answer": 1}, "is a math task"),
        (Code, {}, "no tests"),
        (Code, {"input_output": "{broken"}, "not a valid JSON object"),
        (Code, {"input_output": {"inputs": [], "outputs": []}}, "not empty"),
        (Code, {"input_output": {"inputs": ["1"], "outputs": []}}, "1 inputs and 0 outputs"),
        (Code, {"input_output": calls(["a b"], ["1"])}, "one JSON value"),
        (Code, {"test_list": ["assert f(1) =="]}, "not valid Python"),
        (Code, {"test_list": ["f(1) == 2"]}, "any program would pass"),
        (Code, {"test": "def test_f():\n    assert f()", "entry_point": "f"}, "any program"),
    ],
)
def test_a_bad_row_is_named_with_its_reason(load, kind, fields, reason):
    with pytest.raises(InputError, match=f"line 1: .*{reason}"):
        load([{"prompt": "Do it."} | fields], kind)


def test_the_reward_is_shifted_and_scaled_and_a_cut_off_reply_is_wrong(load):
    env, [task] = load([{"question": "1?", "answer": 1}], reward_bias=0.5, reward_scaling=10)
    assert [v.reward for v in scored(env, task, "\\boxed{1}", "\\boxed{2}")] == [5, -15]
    cut = env.score(task, Reply("\\boxed{1}", cut_off=True))
    assert (cut.score, cut.reward, cut.format_error) == (0, -15, "cut_off")


def test_a_failed_verifier_gives_no_score_and_no_reward(load, monkeypatch, tmp_path):
    env, [math, code] = load([FORMATS["zero"][0], FORMATS["areal stdin"][0]])
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(env._math, "check", lambda *_, **__: Verdict.failed("timeout", "slow"))
    verdicts = [*scored(env, math, "\\boxed{0}"), *scored(env, code, SUM)]
    assert [(v.status, v.score, v.reward) for v in verdicts] == [
        ("timeout", None, None),
        ("sandbox_error", None, None),
    ]


def test_code_is_refused_without_a_sandbox_unless_the_user_opts_out(load, monkeypatch, tmp_path):
    def check(row, **evaluation):
        env, _ = load([row], unsafe_no_sandbox=evaluation.pop("unsafe", False))
        policy = {"model": "any"}
        type(env)(env.settings).check(
            Recipe(env=env.settings, policy=policy, evaluation=evaluation)
        )

    math, code = FORMATS["zero"][0], FORMATS["areal stdin"][0]
    check(code, unsafe=True)
    monkeypatch.setenv("PATH", str(tmp_path))
    check(math)
    check(code, unsafe=True)
    with pytest.raises(InputError, match=r"install bubblewrap.*--run-code-without-sandbox"):
        check(code)
    with pytest.raises(InputError, match="bubblewrap"):
        check(math, file=save(tmp_path / "held-out.jsonl", [code]))


@needs_sandbox
@pytest.mark.slow
def test_each_recipe_has_tasks_of_its_own_whose_solutions_pass(load):
    distinct = {}
    for kind in (Math, Code, MathCode):
        env, tasks = load(kind=kind, eval_share=0.05)
        assert env.size("eval") >= 4 and env.size("train") >= 24
        assert load(kind=kind)[0].task(TaskKey(0, "eval", 0)) in tasks
        distinct |= {task.content_hash: task for task in tasks}
    for task in distinct.values():
        assert env.score(task, Reply(env.demonstration(task, ""))).correct, task.id


@needs_sandbox
@pytest.mark.parametrize("prefill", ["<think>\n", "<think></think>", "```python\n", "\\boxed{"])
def test_a_demonstration_continues_the_prefill(load, prefill):
    env, tasks = load()
    for task in tasks[:2]:
        reply = env.demonstration(task, prefill)
        assert reply.startswith(prefill) and env.score(task, Reply(reply)).correct


def test_a_bare_answer_is_no_demonstration(load):
    env, [task] = load([FORMATS["areal math"][0]])
    with pytest.raises(InputError, match="no worked solution"):
        env.demonstration(task, "")


@pytest.mark.parametrize("name", ["gsm8k.jsonl", "math500.jsonl"])
def test_public_math_files_are_read_as_they_are(load, name):
    env, tasks = load(kind=Math, tasks=shared(name))
    for task in tasks:
        reply = env.demonstration(task, "")
        assert "<<" not in reply and env.score(task, Reply(reply)).correct, task.answer


@needs_sandbox
@pytest.mark.slow
def test_every_canonical_humaneval_solution_passes_whole_and_as_a_body(load):
    env, tasks = load(kind=Code, tasks=shared("humaneval.jsonl"))
    rows = map(json.loads, Path(shared("humaneval.jsonl")).read_text().splitlines())
    for task, row in zip(tasks, rows, strict=True):
        body = f"```python\n{row['canonical_solution']}\n```"
        verdicts = scored(env, task, env.demonstration(task, ""), body)
        assert [verdict.correct for verdict in verdicts] == [True, True], (task.id, verdicts)
