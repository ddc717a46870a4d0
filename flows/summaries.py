"""What each stage did, in words and tables, and what to try next."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING, Any

from rollmill.flows.display import Block, TextTable, shell_path, suggestions

if TYPE_CHECKING:
    from rollmill.pipeline.rollouts.budget import Usage
    from rollmill.pipeline.run.context import RunContext
    from rollmill.pipeline.run.coverage import Coverage
    from rollmill.pipeline.run.round_summary import Generated
    from rollmill.pipeline.run.train import Trained

_STEP_MEASURES = (
    *("loss", "reward", "entropy", "grad_norm", "clipped_share", "capped_share", "logprob_gap"),
    *("kl", "reverse_kl", "pair_accuracy", "pair_margin", "reply_tokens", "staleness"),
)


def generated_blocks(context: RunContext, result: Generated, verb: str = "Sampled") -> list[Block]:
    if context.recipe.filter.keep == "passed":
        return _passed_blocks(context, result)
    text = (
        f"{verb} {result.groups:,} groups ({result.rollouts:,} rollouts) and kept "
        f"{result.kept:,} ({result.kept / max(1, result.groups):.0%})."
    )
    if result.dropped:
        text += f" Dropped: {', '.join(f'{n:,} {why}' for why, n in result.dropped.items())}."
    if result.pass_rate is not None:
        text += f"\nThe pass rate is {result.pass_rate:.1%}."
    if result.level is not None:
        text += f" The ladder is at level {result.level}."
    if result.failed_rollouts:
        text += f"\n{result.failed_rollouts:,} rollouts failed; the query `errors` says why."
    return [text, statistics_table(result.statistics)]


def _passed_blocks(context: RunContext, result: Generated) -> list[Block]:
    """It counts each task by its last try."""
    from rollmill.pipeline.run.retries import tasks_not_kept

    others = tasks_not_kept(context)
    is_scored, sampling = context.env.score_kind != "none", context.recipe.sampling
    tasks = result.kept + sum(own.tasks for own in others)
    text = f"{result.kept:,} of {tasks:,} tasks {'passed' if is_scored else 'have a whole reply'}."
    if result.pass_rate is not None and result.rollouts > tasks and sampling.group_size > 1:
        text += f" Of all replies, the pass rate is {result.pass_rate:.1%}."
    if not others:
        return [text]
    rows = [[own.name, f"{own.tasks:,}", own.example or ""] for own in others]
    blocks: list[Block] = [text, TextTable(["the others", "tasks", "an error"], rows)]
    names = {own.name for own in others}
    if "cut_off" in names and context.invocation.command == "generate":
        blocks.append(
            f"Cut-off replies reached the limit of {sampling.max_tokens:,} tokens. The same --out "
            f"with --set sampling.max_tokens={4 * sampling.max_tokens} makes just those again."
        )
    if names & {"scorer_error", "judge_error"}:
        run = shell_path(context.folder.path)
        blocks.append(f"`rollmill rescore {run}` scores the replies that got no verdict again.")
    return blocks


def reverse_kl_table(by_round: dict[int, float]) -> TextTable:
    """Of about ten rounds, with the first and the last."""
    rounds = list(by_round)
    shown = sorted({*rounds[:: -(-len(rounds) // 10)], rounds[-1]})
    rows = [[str(number), f"{by_round[number]:.4f}"] for number in shown]
    return TextTable(["round", "reverse KL to the teacher, per token"], rows)


def coverage_text(tasks: Coverage) -> str:
    counts = {name: getattr(tasks, name) for name in ("done", "failed", "repeated", "left")}
    listed = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count is not None)
    text = f"Tasks: {listed}" + (f", of {tasks.total:,}." if tasks.total else ".")
    if tasks.held_out:
        text += f" {tasks.held_out:,} more are held out (env.eval_share)."
    if tasks.bad_rows:
        text += f" {tasks.bad_rows:,} bad rows were skipped."
    return text


def trained_blocks(result: Trained) -> list[Block]:
    first, last = result.steps[0], result.steps[-1]
    measures = [name for name in _STEP_MEASURES if name in first and name in last]
    algo = "distillation" if result.algo == "distill" else result.algo.upper()
    return [
        f"Trained policy {result.version} by {algo} on {result.rollouts:,} "
        f"rollouts, in {len(result.steps):,} updates and {result.seconds:.0f} s.",
        TextTable(
            ["measure", "first update", "last update"],
            [[name, f"{first[name]:.4f}", f"{last[name]:.4f}"] for name in measures],
        ),
    ]


def warning_blocks(warnings: list[dict[str, Any]]) -> list[Block]:
    """Again, as they have long scrolled away."""
    lines = [f"- {own['warning']}, round {own['round']}: {own['message']}" for own in warnings]
    return ["\n".join(["The run warned of:", *lines])] if lines else []


def next_steps(context: RunContext) -> list[Block]:
    from rollmill.pipeline.store.policies import best_policy

    invocation, policy = context.invocation, context.policies.newest()
    run = shell_path(context.folder.path)
    recipe = shlex.quote(
        invocation.recipe or invocation.parents[0].description()["recipe_name"] or "RECIPE"
    )
    recipe += " --small" * invocation.small
    if invocation.command == "evaluate":
        wrong = "SELECT rollout_id, completion, answer FROM evals WHERE NOT correct LIMIT 5"
        steps = [f"query {run} '{wrong}'", f"show {run}"]
    elif invocation.command == "calibrate":
        steps = [f"query {run} 'SELECT reply, verdict FROM judgements LIMIT 5'"]
    elif invocation.command == "train":
        steps = [f"query {run} training"]
    elif context.recipe.teacher and context.env.score_kind == "none":
        steps = [f"query {run} rounds", f"report {run}", f"show {run}"]
    elif context.recipe.filter.keep == "passed" and invocation.command != "run":
        only = " --where passed" * (context.env.score_kind != "none")
        steps = [
            f"export {run} --format table{only} --out table.csv",
            f"export {run} --format sft --out sft.jsonl",
            f"show {run}",
        ]
    else:
        trains = invocation.command == "run" and context.recipe.train.enabled
        curve = "win_rate" if context.env.score_kind == "relative" else "learning_curve"
        steps = [
            f"query {run} {curve if trains else 'drop_reasons'}",
            f"query {run} {'hardest_tasks' if context.env.is_single_turn else 'stop_reasons'}",
            f"query {run} 'SELECT completion, answer, reward FROM rollouts WHERE kept LIMIT 5'",
            f"show {run}",
        ]
    if invocation.command == "generate" or not context.recipe.train.enabled:
        algo = "sft" if context.recipe.filter.keep == "passed" else "grpo"
        algo = "distill" if context.recipe.teacher else algo
        has_tokens = context.recipe.policy.traits.gives_tokens
        steps.append(f"train {run} --algo {algo if has_tokens else 'sft --model MODEL'}")
    where = f"{_spending(context.budget.spent())}The data is in {run}"
    if policy.version and policy.folder:
        where += f"\nThe policy is in {shell_path(policy.folder)}"
        chosen = policy.folder
        if (best := best_policy(context.folder)) and best.version != policy.version:
            chosen = context.folder.policy(best.version)
            where += f", and the best one in {shell_path(chosen)}"
        is_unscored = context.loaded_env is not None and context.env.score_kind == "none"
        if not is_unscored:
            steps.append(f"evaluate {recipe} --policy {shell_path(chosen)} --seed 1")
        if is_unscored or invocation.command == "train":
            steps.append(f"merge {shell_path(policy.folder)}")
    return [f"{where}\nTry next:", suggestions(steps)]


def _spending(spent: Usage) -> str:
    dollars = f" and {money(spent.dollars)}" if spent.dollars else ""
    return f"The run has spent {spent.tokens:,.0f} tokens{dollars}.\n" if spent.tokens else ""


def money(dollars: float) -> str:
    return f"${dollars:,.2f}" if dollars >= 0.1 else f"${dollars:.5f}"


def statistics_table(figures: dict[str, float]) -> TextTable:
    rows = [
        [name.replace("_", " "), f"{value:.1%}" if name.endswith("_rate") else f"{value:.4g}"]
        for name, value in figures.items()
    ]
    return TextTable(["statistic", "value"], rows)


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"
