"""Checks of the answers: collapse, errors, dropped groups, cut-off replies and the format."""

from rollmill.pipeline.collapse import ENOUGH_TASKS, has_collapsed
from rollmill.pipeline.curriculum.filter import GROUP_FILTERS
from rollmill.pipeline.datasets.report.checks.finding import (
    MIN_ANSWERS,
    MIN_GROUPS,
    CheckResult,
    Finding,
    Passed,
    passed_unless_above,
    surely_above,
)
from rollmill.pipeline.datasets.report.database import ReportDatabase
from rollmill.pipeline.datasets.report.elements import percent, spaced
from rollmill.pipeline.text import shortened

_DROP_ADVICE = {
    "too_stale": "Raise max_staleness, or sample fewer groups ahead of the trainer.",
    "error": "Mend the errors first.",
    "cut_off": "Raise sampling.max_tokens.",
    "not_passed": "Read some of them. Try another prompt, a stronger model or a larger group.",
    "screened_out": "Their first answers agreed. Give tasks nearer to the model's level.",
}
_ERROR_ADVICE = {
    "prompt_too_long": "Shorten the prompts, or give the server a longer context.",
    "request_failed": "Check the server, and lower policy.concurrency or raise policy.timeout_s.",
    "request_refused": "The server's message says what it refuses.",
    "no_content": "Raise sampling.max_tokens, or check the server's reasoning settings.",
    "invalid_output": "The error says how the reply misses env.schema. Describe that field in the "
    "schema, or raise env.schema_retries. The same command samples these rows again.",
    "env_error": "Mend the environment's episode, which crashed. If its step only took too long, "
    "raise env.score_timeout_s.",
    "teacher_error": "Check the teacher's server, and that its context holds a whole rollout.",
    "replay_diverged": "The environment no longer answers as it did, so sample these tasks again. "
    "An episode must depend only on its task and the model's replies.",
}


def collapse(database: ReportDatabase) -> CheckResult:
    if database.is_unscored:  # a classifier may well give most rows one label
        return None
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


def errors(database: ReportDatabase) -> CheckResult:
    answers = database.total("answers")
    failed = answers - database.total("scored")
    if answers < MIN_ANSWERS and failed < 5:
        return None
    if failed < 5 or not surely_above(0.02, failed, answers):
        text = f"{percent(failed / answers)} of answers ended in an error"
        return passed_unless_above(0.02, failed / answers, text)
    worst = database.named("errors")[0]
    cause = f": {shortened(worst['commonest'], 300).rstrip('.')}" if worst["commonest"] else ""
    lack = (
        "failed" if database.is_unscored else "have no score, and are left out of every pass rate"
    )
    return Finding(
        "errors",
        "problem",
        f"{percent(failed / answers)} of answers ended in an error",
        f"{failed:,} of {answers:,} answers {lack}. "
        f"The commonest error is {worst['status']} ({worst['rollouts']:,}){cause}.",
        _ERROR_ADVICE.get(
            worst["status"], "Mend the cause; rollmill rescore then scores the same samples again."
        ),
    )


def few_kept(database: ReportDatabase) -> CheckResult:
    outcomes = {row["outcome"]: row["groups"] for row in database.rows("filtered")}
    groups, kept = sum(outcomes.values()), outcomes.pop("kept", 0)
    # An answer without a group was never meant for GRPO or DPO.
    if groups < MIN_GROUPS or database.total("group_size", held_out=False) < 2:
        return None
    if not surely_above(0.7, groups - kept, groups):
        text = f"{percent(kept / groups)} of groups were kept"
        return passed_unless_above(0.7, (groups - kept) / groups, text)
    reason, count = next(iter(outcomes.items()))
    advice = _DROP_ADVICE.get(reason, "The funnel lists every reason.")
    if reason in GROUP_FILTERS:
        advice = GROUP_FILTERS[reason].advice
    use = "An answer passed in" if database.is_by_row else "GRPO and DPO can learn from"
    return Finding(
        "few_kept",
        "problem",
        f"Only {percent(kept / groups)} of groups were kept" if kept else "No group was kept",
        f"{use} {kept:,} of {groups:,} groups. The commonest reason for "
        f"dropping one is “{spaced(reason)}” ({count:,}).",
        advice,
        reason,
    )


def cut_off(database: ReportDatabase) -> CheckResult:
    cut, replies = database.total("cut_off"), database.total("with_finish_reason")
    if replies < MIN_ANSWERS:
        return None
    noun = "episodes" if database.episodes() else "replies"
    title = f"{percent(cut / replies)} of {noun} were cut off"
    if not surely_above(0.1, cut, replies):
        return passed_unless_above(0.1, cut / replies, title)
    if database.is_by_row:
        evidence = f"{cut:,} of {replies:,} {noun} reached the token limit, and are not kept."
        return Finding("cut_off", "problem", title, evidence, _DROP_ADVICE["cut_off"], "cut_off")
    if _are_scored_despite_the_limit(database, cut, replies):
        right = percent(database.total("cut_off_and_correct") / cut)
        return Passed(f"{title}, and {right} of those were right all the same")
    return Finding(
        "cut_off",
        "problem",
        title,
        f"{cut:,} of {replies:,} {noun} reached the token limit. Where that costs them their "
        "score, the model is taught to be brief as much as to be right.",
        "Raise sampling.max_tokens, unless the replies loop. train.mask_cut_off keeps them out of "
        "GRPO's loss.",
    )


def _are_scored_despite_the_limit(database: ReportDatabase, cut: int, replies: int) -> bool:
    """As where a short answer fits the limit, and the model would only have gone on."""
    if surely_above(0.1, database.total("cut_off_and_unread"), replies):
        return False
    # A user's reward function names no format error, so the pass rates must show it.
    finished = replies - cut
    rate = database.total("finished_and_correct") / finished if finished >= MIN_ANSWERS else 0
    return database.total("cut_off_and_correct") / cut > max(0.1, rate / 2)


def broken_format(database: ReportDatabase) -> CheckResult:
    broken, scored = database.total("unreadable"), database.total("scored")
    if scored < MIN_ANSWERS or database.is_unscored:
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
