"""Checks an environment with no model: is it repeatable, fair, and hard to cheat?"""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Iterator, Sized
from dataclasses import dataclass, replace
from typing import Any, Literal, cast
from zlib import crc32

from rollmill.pipeline.curriculum.ladder import reachable_levels
from rollmill.pipeline.datasets.run_source import read_runs
from rollmill.pipeline.engines.base import Sample
from rollmill.pipeline.engines.manager import refuse_unfit_teacher
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.registry import environment_class
from rollmill.pipeline.envs.task import Split, Task, TaskKey
from rollmill.pipeline.envs.user_code import has_own
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.chat_format import ChatFormat
from rollmill.pipeline.models.identity import resolve_model
from rollmill.pipeline.recipe.engine import PolicySettings, TeacherSettings
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.rollouts.episode import Conversation, EpisodeRunner
from rollmill.pipeline.rollouts.replay import demonstration_columns
from rollmill.pipeline.rollouts.scorer import last_reply, score_replies
from rollmill.pipeline.rollouts.transcript import Transcript
from rollmill.pipeline.run.first_task import checked_task, show_task
from rollmill.pipeline.scoring.judges.client import check_judge, gather_or_cancel
from rollmill.pipeline.scoring.verdict import Verdict
from rollmill.pipeline.text import shortened

_TASKS_COMPARED, _TASKS_SCORED = 500, 50
_TASKS_TRIED_FOR_THE_FORM = 3
_MOST_THAT_A_CONSTANT_MAY_PASS = 0.8
_CONSTANTS = ("yes", "0", "I don't know.")

_Script = tuple[Task, list[Sample]]
"""The replies that stand in for a model's."""
_Played = tuple[dict[str, Any], Verdict]
"""The columns of its conversation, and its verdict."""


@dataclass(frozen=True)
class Check:
    name: str
    outcome: Literal["passed", "failed", "skipped"]
    detail: str


def validate(recipe: Recipe) -> list[Check]:
    kind = environment_class(recipe.env.name)
    with (
        contextlib.ExitStack() as cleanup,
        contextlib.closing(kind(recipe.env)) as env,
        contextlib.closing(kind(recipe.env)) as twin,
        asyncio.Runner() as loop,  # one for all checks, since the tools' locks belong to it
        contextlib.closing(env.recipe_tools),
    ):
        read_runs(recipe, None, cleanup)
        _ = env.output_schema  # refuses a bad one
        env.check(recipe)
        env.recipe_tools.check()
        env.check_reward_parameters()
        rubrics = [term.name for term in env.reward_terms() if term.asks_judge]
        if rubrics:
            check_judge(recipe, votes=1)
        keys = _keys(recipe, env, "train", recipe.seed)
        tasks = [checked_task(env, key) for key in keys]
        if tasks:
            show_task(tasks[0])
        # In the other order, so that a task that depends on those before it shows.
        with _without_repeating_messages():
            again = [checked_task(twin, key) for key in reversed(keys)][::-1]
        changed = [task for task, other in zip(tasks, again, strict=True) if task != other]
        checks = [_check("tasks are repeatable", changed, tasks, "differ when made again")]
        checks.append(_overlap(recipe, env, tasks))
        scored = tasks[:_TASKS_SCORED]
        checks += _scoring_checks(env, scored, recipe.sampling.prefill, loop)
        if rubrics:
            detail = f"{', '.join(rubrics)}; no judge was asked, so try them with `score`"
            checks.append(Check("the rubrics have their columns", "passed", detail))
        if recipe.teacher:
            checks.append(_teacher_check(recipe.policy, recipe.teacher))
        return checks


def _teacher_check(policy: PolicySettings, teacher: TeacherSettings) -> Check:
    """It loads the two tokenizers, and no weights."""
    name = "the teacher can score the policy's tokens"
    ours, theirs = (
        ChatFormat(resolve_model(own.model, own.revision), own) if own.traits.gives_tokens else None
        for own in (policy, teacher)
    )
    hashes = [own.tokenizer_hash if own else None for own in (ours, theirs)]
    try:
        refuse_unfit_teacher(policy, teacher, hashes)
    except InputError as error:
        return Check(name, "failed", str(error))
    assert ours and theirs
    theirs.usual_stop(teacher.end_of_turn)  # refuses a wrong one
    return Check(name, "passed", f"one vocabulary of {ours.vocabulary_size:,} tokens")


@contextlib.contextmanager
def _without_repeating_messages() -> Iterator[None]:
    logger = logging.getLogger("rollmill")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _keys(recipe: Recipe, env: Environment, split: Split, seed: int) -> list[TaskKey]:
    levels: list[int | None] = [*reachable_levels(recipe.curriculum, env.levels)] or [None]
    size = env.size(split)
    count = _TASKS_COMPARED if size is None else min(size, _TASKS_COMPARED)
    return [TaskKey(seed, split, index, levels[index % len(levels)]) for index in range(count)]


def _overlap(recipe: Recipe, env: Environment, tasks: list[Task]) -> Check:
    name = "training and evaluation are apart"
    if recipe.evaluation.file is not None:
        held_out = env.read_tasks(recipe.evaluation.file)
    else:
        held_out = [checked_task(env, key) for key in _keys(recipe, env, "eval", recipe.seed)]
    if not held_out:
        return Check(name, "skipped", "no task is held out")
    if size := env.size("train"):
        more = [TaskKey(recipe.seed, "train", index, tasks[0].level) for index in range(size)]
    else:
        more = _keys(recipe, env, "train", recipe.seed + 1)
    trained = {*map(env.split_key, tasks), *(env.split_key(checked_task(env, key)) for key in more)}
    shared = [task for task in held_out if env.split_key(task) in trained]
    return _check(name, shared, held_out, "held out are also for training")


def _scoring_checks(
    env: Environment, tasks: list[Task], prefill: str, loop: asyncio.Runner
) -> Iterator[Check]:
    def verdicts_of(scripts: list[_Script]) -> list[Verdict]:
        return [verdict for _, verdict in loop.run(_play_all(env, scripts))]

    names = ("gold answers pass", "an empty reply fails", "no constant reply passes")
    if env.score_kind == "none":
        yield from (Check(name, "skipped", "nothing scores the replies") for name in names)
        return
    if env.output_schema:
        why = "replies must fit env.schema: try some with `score`"
        yield from (Check(name, "skipped", why) for name in names)
        return
    if env.roles() - {"rewriter"} or env.score_kind == "relative":
        is_judged = "judge" in env.roles() or env.score_kind == "relative"
        why = "a judge scores: see `calibrate`" if is_judged else "a model plays the user"
        yield from (Check(name, "skipped", why) for name in names)
        return

    form = _form_that_passes(env, tasks, prefill, loop)
    golds = [(task, own) for task in tasks if (own := _gold_replies(env, task, prefill, form))]
    if played := loop.run(_play_all(env, golds)):
        yield _gold_check(names[0], env, golds, played)
    else:
        yield Check(names[0], "skipped", "the tasks have no answer or worked answer")

    def always(reply: str) -> list[_Script]:
        return [(task, [Sample(completion=reply)] * env.settings.max_turns) for task in tasks]

    verdicts = verdicts_of(always(""))
    bad = [task for task, v in zip(tasks, verdicts, strict=True) if _passes(v) or v.score is None]
    errors = "".join(f": {verdict.error}" for verdict in verdicts[:1] if verdict.error)
    yield _check(names[1], bad, tasks, f"pass or get no verdict{errors}")

    commonest = Counter(task.answer for task, _ in golds).most_common(1)
    frequent = [own[-1].completion or "" for task, own in golds if task.answer == commonest[0][0]]
    # A scorer that only looks for the answer somewhere in the reply falls for the last one.
    all_at_once = " ".join(task.answer or "" for task in tasks)
    passed = {
        reply: sum(map(_passes, verdicts_of(always(reply))))
        for reply in (*frequent[:1], *_CONSTANTS, all_at_once)
    }
    best = max(passed, key=lambda reply: passed[reply])
    cheats = len(tasks) > 1 and passed[best] > _MOST_THAT_A_CONSTANT_MAY_PASS * len(tasks)
    detail = f"the best, {shortened(best, 40)!r}, passes {passed[best]} of {len(tasks)}"
    yield Check(names[2], "failed" if cheats else "passed", detail)

    if env.has_episodes:
        constants = always(_CONSTANTS[1])
        scripts, first = [*golds, *constants], played + loop.run(_play_all(env, constants))
        second = loop.run(_play_all(env, scripts))
        changed = [own[0] for own, a, b in zip(scripts, first, second, strict=True) if a != b]
        check = _check(
            "episodes are repeatable", changed, scripts, "answer the same replies otherwise"
        )
        if not changed and all(own["tools"] and not own["tool_call_count"] for own, _ in first):
            untried = "; no tool was tried, as no `demonstration` calls one"
            check = replace(check, detail=check.detail + untried)
        yield check


def _form_that_passes(
    env: Environment, tasks: list[Task], prefill: str, loop: asyncio.Runner
) -> int:
    """Its place in `answers_as_replies`."""
    tried = [task for task in tasks if task.answer][:_TASKS_TRIED_FOR_THE_FORM]
    count = len(env.answers_as_replies(tried[0].answer or "")) if tried else 0
    for form in range(count if count > 1 else 0):
        scripts = [(task, _gold_replies(env, task, prefill, form)) for task in tried]
        if any(_passes(verdict) for _, verdict in loop.run(_play_all(env, scripts))):
            return form
    return 0


def _gold_check(name: str, env: Environment, golds: list[_Script], played: list[_Played]) -> Check:
    wrong = [task for (task, _), (_, v) in zip(golds, played, strict=True) if not _passes(v)]
    cause = "".join(f"; {verdict.error}" for _, verdict in played[:1] if verdict.error)
    if has_own(env, "episode") and not has_own(env, "demonstration") and not cause:
        advice = "write a `demonstration` that shows how it is given"
        if all(own["tools"] and own["stop_reason"] != "done" for own, _ in played) and wrong:
            return Check(name, "skipped", f"an answer as a reply ends no episode: {advice}")
        cause = f" as the only reply (if that is not enough, {advice})"
    return _check(name, wrong, golds, f"fail with their own answer{cause}")


def _gold_replies(env: Environment, task: Task, prefill: str, form: int) -> list[Sample]:
    try:
        messages = demonstration_columns(env, task, prefill)["messages"][len(task.prompt) :]
    except InputError:
        reply = task.answer and env.answers_as_replies(task.answer)[form]
        return [Sample(completion=reply)] if reply else []
    return [turn.sample for turn in Transcript.of_messages(messages).turns]


async def _play_all(env: Environment, scripts: list[_Script]) -> list[_Played]:
    return await gather_or_cancel(_play(env, *script) for script in scripts)


async def _play(env: Environment, task: Task, replies: list[Sample]) -> _Played:
    async def next_reply(conversation: Conversation, _: Transcript) -> Sample:
        has_more = conversation.turns < len(replies)
        return replies[conversation.turns] if has_more else Sample(status="prompt_too_long")

    no_judge_client, transcript = cast(Any, None), Transcript()
    runner = EpisodeRunner(env, task, task.prompt, transcript, 1, no_judge_client, next_reply)
    verdict = (await runner.run()).verdict
    columns = transcript.conversation_columns(task.prompt)
    if verdict is None:
        reply = last_reply(columns["messages"])
        # There is no tokenizer here, so words stand in for tokens.
        reply = replace(reply, token_ids=[crc32(word.encode()) for word in reply.text.split()])
        [verdict] = await score_replies(env, task, [reply], no_judge_client)
    return columns, verdict


def _passes(verdict: Verdict) -> bool:
    return bool(verdict.correct) or (verdict.score is not None and verdict.score >= 1)


def _check(name: str, faulty: list[Task], of: Sized, fault: str) -> Check:
    if not faulty:
        return Check(name, "passed", f"{len(of)} tasks")
    example = shortened(faulty[0].id or faulty[0].prompt[-1]["content"], 60)
    return Check(name, "failed", f"{len(faulty)} of {len(of)} {fault}; the first: {example}")
