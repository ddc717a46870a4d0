"""On-policy distillation, from the teacher's stored values to what the student learns."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model

import rollmill
from rollmill.pipeline.models.logprobs import LogprobModel
from rollmill.pipeline.run.opening import open_run
from rollmill.pipeline.run.rounds import run_rounds
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.run_settings import Invocation
from rollmill.pipeline.store.teacher_settings import with_teacher
from rollmill.pipeline.training import losses
from support import exact_episodes
from support.rounds import RECIPE, opened, play
from support.runs import read
from support.scripted_server import error, turns
from support.tiny_models import load_plain, make_model, make_tokenizer, plain_logprobs
from support.training import settings, stale_rows, steps_of, write_rows

TOKENIZER = make_tokenizer()
PROMPT = TOKENIZER.encode(f"<|start|>user\nt1 {'q' * 24}<|end|>\n<|start|>assistant\n<answer>")


@pytest.fixture(scope="module")
def teacher(counter, tmp_path_factory):
    """An adapter that prefers 1, where the model guesses 0 or 1."""
    torch.manual_seed(0)
    network = get_peft_model(load_plain(counter), LoraConfig(r=4, target_modules="all-linear"))
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(5):
        (-plain_logprobs(network, PROMPT, TOKENIZER.encode("1"))).backward()
        optimizer.step()
        optimizer.zero_grad()
    network.save_pretrained(folder := tmp_path_factory.mktemp("teacher"))
    return folder


@pytest.fixture
def generate(cli, counter):
    Path("letters.yaml").write_text(RECIPE)

    def run(*arguments, code=0, **teacher):
        flags = [f"--set=teacher.{name}={value}" for name, value in teacher.items()]
        common = ("letters.yaml", "--model", counter, "--groups", 2, "--out", "run")
        return cli("generate", *common, *flags, *arguments, code=code)

    return run


@pytest.fixture
def served(new_server, counter):
    return new_server(counter, TOKENIZER), new_server(counter, TOKENIZER)


@torch.no_grad()
def assert_scored_by(network, rows, tokens_of=lambda row: row["completion_token_ids"]):
    assert rows
    for row in rows:
        expected = plain_logprobs(network, row["prompt_token_ids"], tokens_of(row))
        expected *= torch.tensor(row["loss_mask"])
        assert row["teacher_logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_kl_to_the_teacher_falls_and_with_the_sign_flipped_rises(
    counter, teacher, tmp_path, monkeypatch, sign
):
    advantages = losses.distillation_advantages
    monkeypatch.setattr(losses, "distillation_advantages", lambda *own: sign * advantages(*own))
    fields = {"policy.model": str(counter), "teacher.policy": str(teacher), "rounds": 2}
    fields |= {"train.algo": "distill", "groups": 6, "train.batch_size": 8}
    with opened(tmp_path / "run", fields) as plan:
        play(plan)

    with torch.no_grad():
        theirs, before, after = (
            load_plain(counter, adapter)(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1)
            for adapter in (teacher, None, tmp_path / "run/policies/0002")
        )
    before, after = ((own.exp() * (own - theirs)).sum() for own in (before, after))
    assert after < 0.8 * before if sign > 0 else after > 1.1 * before


def test_unscored_prompts_teach_one_reply_each_and_train_again_without_the_teacher(
    cli, counter, teacher
):
    Path("prompts.txt").write_text("".join(f"Question {n}\n" for n in range(4)))
    shutil.copytree(teacher, "teacher")
    fields = {"env.tasks": "prompts.txt", "policy.model": str(counter), "rounds": 2, "groups": 2}
    fields |= {"train.algo": "distill", "teacher.policy": "teacher", "sampling.max_tokens": 3}
    fields["train.learning_rate"] = 0.002
    with open_run(Invocation("run", "prompts", True, fields), RunFolder(Path.cwd() / "run")) as run:
        result = run_rounds(run)
    rows = read("run")
    assert len({row["task_hash"] for row in rows}) == 4 and all(row["kept"] for row in rows)
    assert not read("run", "evals")
    assert not [own for own in read("run", "metrics") if own["stage"] == "warning"]
    assert_scored_by(load_plain(counter, teacher), rows)
    first = [row for row in rows if row["round"] == 0]
    gaps = [a - b for r in first for a, b in zip(r["logprobs"], r["teacher_logprobs"], strict=True)]
    measured = [result.reverse_kl[0], steps_of("run")[0]["reverse_kl"]]
    measured.append(cli("query", "run", "rounds", "--format", "json").json()[0]["reverse_kl"])
    assert measured == pytest.approx([sum(gaps) / len(gaps)] * 3, abs=1e-4)

    shutil.rmtree("teacher")
    assert "by distillation on 4 rollouts" in cli("train", "run").out
    assert "must be 0" in cli("train", "run", *settings(reward_weight=1), code=2).message
    cli("report", "run", "--out", "report.html")
    assert "Reverse KL" in Path("report.html").read_text()


def test_a_student_that_equals_its_teacher_stays_whatever_the_temperature(cli, generate, counter):
    generate("--set=sampling.temperature=0.5", model=counter)
    assert "not the same model" not in cli("train", "run", "--algo=distill", "--out=t").err
    assert steps_of("t")[0]["grad_norm"] < 1e-4


@pytest.mark.parametrize("loss", ["ppo", "cispo", "gspo"])
def test_the_gradient_on_stale_episodes_with_a_reward(tiny_model, tmp_path, loss):
    rows = stale_rows(model := tiny_model(), groups=2)
    for row in rows:
        row.loss_mask = [place != 1 for place in range(len(row.logprobs))]
        row.teacher_logprobs = [-0.9 * (token % 9) for token in row.completion_token_ids]
        row.reward = row.reward if row.group_id == "0" else 1.0
    write_rows(tmp_path / "data/rows.parquet", rows)
    fields = {"loss": loss, "reward_weight": 0.5, "scale_advantages": False, "loss_mean": "token"}
    fields = {f"train.{name}": value for name, value in (fields | {"weights": "all"}).items()}
    update = exact_episodes.train_once(tmp_path / "data", "distill", tmp_path / "out", fields)

    network, total = load_plain(model), 0
    for row in rows:
        ours = plain_logprobs(network, row.prompt_token_ids, row.completion_token_ids)
        weight = (ours.detach() - torch.tensor(row.logprobs)).exp()
        mean = sum(own.reward for own in rows if own.group_id == row.group_id) / 4
        advantage = torch.tensor(row.teacher_logprobs) - ours.detach() + 0.5 * (row.reward - mean)
        total -= (weight * (weight <= 5) * advantage * ours)[row.loss_mask].sum()
    (total / sum(sum(row.loss_mask) for row in rows)).backward()
    expected = {name: weight.grad for name, weight in network.named_parameters()}
    torch.testing.assert_close(update.gradients, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["qwen", "windowed"])
def test_an_episodes_sampled_tokens_are_scored_and_its_prompt_computed_once(
    cli, tiny_model, served, counter, monkeypatch, architecture
):
    served[0].reply = lambda prompt, rng: str(rng.randrange(100))
    passes, forward = [], LogprobModel.forward
    monkeypatch.setattr(LogprobModel, "forward", lambda *own: passes.append(own) or forward(*own))
    fields = {"policy.engine": "vllm", "policy.base_url": served[0].url, "groups": 1}
    fields |= {"sampling.group_size": 3, "teacher.model": str(tiny_model(architecture))}
    exact_episodes.generate(Path("run"), counter, fields | {"teacher.batch_tokens": 900})
    assert all(row["turns"] == 3 for row in read("run"))
    assert_scored_by(load_plain(tiny_model(architecture)), read("run"))
    assert (len(passes) == 1) == (architecture == "qwen")


def test_a_teacher_is_asked_about_its_own_end_of_turn(generate, counter):
    shutil.copytree(counter, "other")
    tokenizer = make_tokenizer()
    tokenizer.eos_token = "<|start|>"
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|start|>{% endfor %}"
    tokenizer.save_pretrained("other")
    generate("--set=sampling.max_tokens=4", model="other")
    end, other_end = TOKENIZER.encode("<|end|><|start|>")
    rows = [row for row in read("run") if row["completion_token_ids"][-1] == end]
    assert_scored_by(
        load_plain(counter), rows, lambda row: [*row["completion_token_ids"][:-1], other_end]
    )


def test_a_token_in_the_padding_of_the_students_embedding_is_ruled_out(generate, served, counter):
    served[0]._token_choice = lambda body, rng: {
        "token_ids": [5, len(TOKENIZER) + 3],
        "logprobs": {"token_logprobs": [-1.0, -1.0]},
    }
    generate("--engine=vllm", "--base-url", served[0].url, model=counter)
    assert {(row["status"], row["teacher_logprobs"][1]) for row in read("run")} == {("ok", -100)}


def test_after_a_stop_the_samples_are_scored_and_not_sampled_again(cli, generate, served, counter):
    student, teacher = served
    student.reply = turns("0")

    async def refuse_key(request, body):
        return error(401, "Incorrect API key") if "prompt_logprobs" in body else None

    teacher.intercept = refuse_key
    flags = ("--engine=vllm", "--base-url", student.url, "--set=policy.concurrency=1", "--groups=1")
    own = {"model": counter, "base_url": teacher.url, "price": "{input: 1000000, output: 0}"}
    generate(*flags, **own, code=2)
    teacher.intercept = student.reply = None
    generate(*flags, **own)
    rows, [asked] = read("run"), read("run", "judgements")
    assert len(rows) == 8 and all(row["kept"] and row["score"] == 1 for row in rows)
    for row in rows:
        assert row["teacher_logprobs"] == [-token / 8 for token in row["completion_token_ids"]]
    tokens = rows[0]["prompt_tokens"] + 8 * 2
    assert (asked["role"], asked["prompt_tokens"], asked["cost_usd"]) == ("teacher", tokens, tokens)
    assert cli("query", "run", "spending", "--format", "json").json()[0]["dollars"] == tokens


def test_a_teachers_failure_is_an_error_until_generate_is_repeated(cli, generate, served, counter):
    async def fail_on_q(request, body):
        is_q = "prompt_logprobs" in body and "qqq" in TOKENIZER.decode(body["prompt"][0])
        return error(400, "No.") if is_q else None

    served[1].intercept = fail_on_q
    generate(model=counter, base_url=served[1].url)
    cli("rescore", "run", "--out", "again")
    for run in ("run", "again"):
        seen = {(r["answer"], r["status"], r["kept"], r["reward"] is None) for r in read(run)}
        assert seen == {("0", "ok", True, False), ("1", "teacher_error", False, True)}

    served[1].intercept = None
    generate(model=counter, base_url=served[1].url)
    assert sorted(row["answer"] for row in read("run") if row["kept"]) == ["0"] * 8 + ["1"] * 8


def test_what_is_shared_names_the_teachers_adapter_and_not_its_place(cli, generate, teacher):
    shutil.copytree(teacher, "secret-folder/tutor")
    generate(policy="secret-folder/tutor")
    cli("report", "run", "--out", "shared/report.html")
    cli("publish", "run", "me/data", "--dry-run", "shared/data")
    files = {path.name: path.read_bytes() for path in Path("shared").rglob("*.*")}
    assert b"tutor" in files["report.html"] and b"adapter | tutor" in files["README.md"]
    assert not [name for name, content in files.items() if b"secret-folder" in content]


def test_a_teachers_policy_may_lie_in_the_root_folder(teacher):
    stored = {"recipe": {"teacher": {"policy": "/teacher"}}}
    tree = with_teacher({"teacher": {"policy": str(teacher)}}, "generate", (), stored)
    assert tree["teacher"]["policy"] == str(teacher)


def test_a_resumed_run_keeps_the_policy_that_its_teacher_had(cli, generate, teacher, counter):
    def save(version):
        shutil.copytree(teacher, folder := Path(f"rl/policies/{version:04d}"))
        (folder / "policy.json").write_text(json.dumps({"version": version}))

    write_rows("data/rows.parquet", stale_rows(counter, groups=1))
    cli("train", "data", "--out", "rl")
    generate(policy="rl")
    save(2)
    generate("--groups", 3, policy="rl")
    assert_scored_by(load_plain(counter, "rl/policies/0001"), read("run"))
    assert "another teacher" in generate(policy="rl/policies/0002", code=2).message


def test_what_cannot_work_is_refused_before_sampling(cli, generate, counter, on_server, server):
    make_model("foreign", tokenizer=make_tokenizer(["extra"]))
    assert "another tokenizer" in generate(model="foreign", code=2).message
    assert "one token" in generate(model=counter, end_of_turn="stop", code=2).message
    assert "only vllm and embedded" in generate(model=counter, engine="openai", code=2).message
    assert "filter.keep is `all`" in generate("--screen", model=counter, code=2).message
    refusal = cli("generate", *on_server, f"--set=teacher.model={counter}", code=2).message
    assert "gives none" in refusal and not server.bodies and not read("run")
    assert "needs a teacher" in cli("run", "letters.yaml", "--algo=distill", code=2).message
    assert "--algo distill" in cli("run", "letters.yaml", "--set=teacher.model=x", code=2).message
    flags = (f"--set=policy.model={counter}", "--set=teacher.model=foreign")
    assert "another tokenizer" in cli("validate", "letters.yaml", *flags, code=2).out

    write_rows("data/rows.parquet", stale_rows(counter, groups=1))
    with pytest.raises(rollmill.InputError, match="no teacher's log-probabilities"):
        rollmill.train("data", algo="distill")
