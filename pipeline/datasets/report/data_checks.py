"""Checks of the sampled answers."""

from rollmill.pipeline.collapse import ENOUGH_TASKS, has_collapsed
from rollmill.pipeline.datasets.report.database import Database
from rollmill.pipeline.datasets.report.findings import (
    Finding,
    Passed,
    Verdict,
    passed_unless_above,
    surely_above,
)
from rollmill.pipeline.datasets.report.wording import percent, spaced
from rollmill.pipeline.text import shortened

_ENOUGH_GROUPS = 20
_ENOUGH_ANSWERS = 30

_WHEN_DROPPED = {
    "too_easy": "Give harder tasks or a higher --level, or raise filter.max_pass_rate.",
    "too_hard": "Give easier tasks or a lower --level, begin with a warm start, or lower "
    "filter.min_pass_rate.",
    "no_signal": "The answers of a group score alike. Raise --group-size or sampling.temperature.",
    "too_stale": "Raise max_staleness, or sample fewer groups ahead of the trainer.",
    "error": "Mend the errors first.",
    "screened_out": "Their first answers agreed. Give tasks nearer to the model's level.",
}
_WHEN_FAILED = {
    "prompt_too_long": "Shorten the prompts, or give the server a longer context.",
    "request_failed": "Check the server, and lower policy.concurrency or raise policy.timeout_s.",
    "request_refused": "The server's message says what it refuses.",
    "no_content": "Raise sampling.max_tokens, or check the server's reasoning settings.",
}


def few_kept(database: Database) -> Verdict:
    outcomes = {row["outcome"]: row["groups"] for row in database.rows("filtered")}
    groups, kept = sum(outcomes.values()), outcomes.pop("kept", 0)
    # An answer without a group was never meant for GRPO or DPO.
    if groups < _ENOUGH_GROUPS or database.total("group_size", held_out=False) < 2:
        return None
    if not surely_above(0.7, groups - kept, groups):
        text = f"{percent(kept / groups)} of groups were kept"
        return passed_unless_above(0.7, (groups - kept) / groups, text)
    reason, count = next(iter(outcomes.items()))
    advice = _WHEN_DROPPED.get(reason, "The funnel lists every reason.")
    return Finding(
        "few_kept",
        "problem",
        f"Only {percent(kept / groups)} of groups were kept" if kept else "No group was kept",
        f"GRPO and DPO can learn from {kept:,} of {groups:,} groups. The commonest reason for "
        f"dropping one is “{spaced(reason)}” ({count:,}).",
        advice,
        reason,
    )


def errors(database: Database) -> Verdict:
    answers = database.total("answers")
    failed = answers - database.total("scored")
    if answers < _ENOUGH_ANSWERS and failed < 5:
        return None
    if failed < 5 or not surely_above(0.02, failed, answers):
        text = f"{percent(failed / answers)} of answers ended in an error"
        return passed_unless_above(0.02, failed / answers, text)
    worst = database.named("errors")[0]
    cause = f": {shortened(worst['commonest'], 300).rstrip('.')}" if worst["commonest"] else ""
    return Finding(
        "errors",
        "problem",
        f"{percent(failed / answers)} of answers ended in an error",
        f"{failed:,} of {answers:,} answers have no score, and are left out of every pass rate. "
        f"The commonest error is {worst['status']} ({worst['rollouts']:,}){cause}.",
        _WHEN_FAILED.get(
            worst["status"], "Mend the cause; rollmill rescore then scores the same samples again."
        ),
    )


def cut_off(database: Database) -> Verdict:
    cut, replies = database.total("cut_off"), database.total("with_finish_reason")
    if replies < _ENOUGH_ANSWERS:
        return None
    title = f"{percent(cut / replies)} of replies were cut off"
    if not surely_above(0.1, cut, replies):
        return passed_unless_above(0.1, cut / replies, title)
    return Finding(
        "cut_off",
        "problem",
        title,
        f"{cut:,} of {replies:,} replies reached the token limit. They seldom score, so the model "
        "is taught to be brief as much as to be right.",
        "Raise sampling.max_tokens, unless the replies loop. train.mask_cut_off keeps them out of "
        "GRPO's loss.",
    )


def broken_format(database: Database) -> Verdict:
    broken, scored = database.total("unreadable"), database.total("scored")
    if scored < _ENOUGH_ANSWERS:
        return None
    title = f"{percent(broken / scored)} of replies broke the format"
    if not surely_above(0.25, broken, scored):
        return passed_unless_above(0.25, broken / scored, title)
    return Finding(
        "format",
        "suspect",
        title,
        f"No answer could be read from {broken:,} of {scored:,} replies, so the score measures "
        "the format more than the task.",
        "Check the prompt and the chat template, set sampling.prefill, or begin with a warm start.",
    )


def collapse(database: Database) -> Verdict:
    rows = database.rows("commonest_answers", has_every_text=not database.lacks_text)
    newest = [row for row in rows if row["tasks"] >= ENOUGH_TASKS]
    for row in newest:
        if has_collapsed(row["tasks"], row["share"], row["gold_share"]):
            where = "policy {}'s held-out answers" if row["held_out"] else "round {}'s answers"
            answer = "the same" if row["answer"] is None else f"“{row['answer']}”"
            return Finding(
                "collapse",
                "problem",
                "The model gives one answer to every task",
                f"{percent(row['share'])} of {where.format(row['number'])} are {answer}, over "
                f"{row['tasks']:,} tasks.",
                "Go back to an earlier policy, and try a warm start, a lower "
                "train.learning_rate, or train.kl_weight.",
            )
    return Passed("the newest answers have not collapsed") if newest else None


CHECKS = (collapse, errors, few_kept, cut_off, broken_format)
