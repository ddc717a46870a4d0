"""`rollmill curate`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rollmill.flows.commands.shared import OutOptions, RecipeCommand, RunsArgument
from rollmill.flows.display import Block, CommandOutput, TextTable, shell_path, suggestions
from rollmill.flows.options import option

if TYPE_CHECKING:
    from rollmill.pipeline.store.folder import RunFolder


class CurateCommand(RunsArgument, OutOptions, RecipeCommand):
    """Make a cleaned run from one or several, in which every removed row says why.

    The steps run in the order below. With none, those in the first run's recipe are used, or else
    --cut-off --looping --copied-groups.
    """

    command = "curate"
    examples = (
        "runs/first --out runs/clean",
        "runs/first --shortest-correct --min-reply-chars 200",
        "runs/first --majority-vote answer --min-agreement 0.75 --max-per-task 1",
        "runs/a runs/b --exact-duplicates --near-duplicates --max-per-task 4",
        "runs/first --overlap gsm8k-test.jsonl --where 'level >= 3' --balance level",
        "runs/first --overlap '{path: openai/gsm8k, config: main, split: test}'",
        "runs/first --recipe curation.yaml",
    )
    has_json = True

    recipe: str | None = option("a YAML file with a `curate:` section; flags add to it", "FILE")
    where: list[str] | None = option(
        "what a row must meet to stay; it can read your columns and fields",
        "SQL",
        sets="curate.where",
    )
    min_pass_rate: float | None = option("remove harder tasks", "P", sets="curate.min_pass_rate")
    max_pass_rate: float | None = option("remove easier tasks", "P", sets="curate.max_pass_rate")
    overlap: list[str | dict[str, Any]] | None = option(
        "remove what overlaps this evaluation set, a file or Hub dataset",
        "FILE",
        sets="curate.overlap",
    )
    cut_off: bool | None = option(
        "remove replies that reached the token limit", sets="curate.cut_off"
    )
    min_reply_tokens: int | None = option(
        "remove replies with fewer tokens", "N", sets="curate.min_reply_tokens"
    )
    min_reply_chars: int | None = option(
        "remove replies with fewer characters", "N", sets="curate.min_reply_chars"
    )
    max_reply_tokens: int | None = option(
        "remove replies with more tokens", "N", sets="curate.max_reply_tokens"
    )
    max_reply_chars: int | None = option(
        "remove replies with more characters", "N", sets="curate.max_reply_chars"
    )
    looping: bool | None = option(
        "remove replies that mostly repeat themselves", sets="curate.looping"
    )
    majority_vote: str | None = option(
        "leave the replies that agree with most of their task's, in: answer, reply or fields.NAME",
        "WHAT",
        sets="curate.majority_vote",
    )
    min_agreement: float | None = option(
        "the least share of a task's samples that wins a vote (default: 0.5)",
        "P",
        sets="curate.min_agreement",
    )
    vote_ties: str | None = option(
        "what becomes of answers that tie (default: remove)",
        choices=("remove", "keep", "random"),
        sets="curate.vote_ties",
    )
    best_of_n: bool | None = option(
        "leave each task's highest-scoring reply, if it passed", sets="curate.best_of_n"
    )
    shortest_correct: bool | None = option(
        "leave each task's shortest reply that passed", sets="curate.shortest_correct"
    )
    top: int | None = option("leave the K best or shortest (default: 1)", "K", sets="curate.top")
    copied_groups: bool | None = option(
        "remove whole groups that repeat another; safe for GRPO", sets="curate.copied_groups"
    )
    exact_duplicates: bool | None = option(
        "remove rows that repeat a prompt and reply, within a group too",
        sets="curate.exact_duplicates",
    )
    near_duplicates: bool | None = option(
        "remove rows whose reply is nearly an earlier one", sets="curate.near_duplicates"
    )
    similarity: float | None = option(
        "of near duplicates (default: 0.8)", "S", sets="curate.similarity"
    )
    max_groups_per_task: int | None = option(
        "leave at most N groups with one prompt", "N", sets="curate.max_groups_per_task"
    )
    max_per_task: int | None = option(
        "leave at most N rollouts with one prompt", "N", sets="curate.max_per_task"
    )
    balance: list[str] | None = option(
        "leave equally many groups of each", choices=("level", "env"), sets="curate.balance"
    )
    seed: int | None = option("chooses the rows that a limit leaves", "N", sets="curate.seed")
    out: str | None = option("the new run folder (default: under runs/)", "DIR")

    def recipe_fields(self) -> dict[str, Any]:
        from rollmill.pipeline.recipe.files import parse_value

        fields = super().recipe_fields()
        if self.overlap:
            fields["curate.overlap"] = [
                parse_value(one) if isinstance(one, str) and one.startswith("{") else one
                for one in self.overlap
            ]
        return fields

    def execute(self) -> CommandOutput:
        from rollmill.pipeline.datasets.curate.curate import curate
        from rollmill.pipeline.datasets.curate.settings import resolve_settings
        from rollmill.pipeline.run.opening import folder_for
        from rollmill.pipeline.store.run_settings import Invocation
        from rollmill.pipeline.store.sources import open_sources

        fields = self.recipe_fields()
        sources, folder = open_sources(self.runs), folder_for(self.out, Invocation("curate"))
        curate(sources, resolve_settings(self.recipe or None, fields, sources, folder), folder)
        return _summary(folder)


def _summary(folder: RunFolder) -> CommandOutput:
    from rollmill.pipeline.recipe.files import lookup
    from rollmill.pipeline.store.query import named_queries
    from rollmill.pipeline.store.views import connect

    with connect(folder) as database:
        funnel = database.sql(named_queries()["funnel"]).pl().to_dicts()
    total, kept = funnel[0]["remaining"], funnel[-1]["remaining"]
    removed = sum(step["dropped"] for step in funnel if step["stage"] == "curation")
    rows = [
        [
            *(step["stage"], step["step"]),
            *(f"{step['dropped']:,}", f"{step['remaining']:,}", f"{step['share_remaining']:.1%}"),
        ]
        for step in funnel
    ]
    summary = f"Removed {removed:,} of {total:,} rollouts."
    if removed == total:
        summary += " Nothing is left: loosen the step that removed the most."
    elif lookup(folder.description(), "recipe.filter.keep") == "passed":
        summary += f" Of the other {total - removed:,}, {kept:,} passed and are kept."
    else:
        summary += (
            f" Of the other {total - removed:,}, {kept:,} are kept for GRPO and DPO, "
            "and SFT takes every right answer."
        )
    run = shell_path(folder.path)
    steps = [f"query {run} 'SELECT drop_reason, completion FROM rollouts WHERE removed LIMIT 5'"]
    steps += [f"report {run} --out report.html"]
    steps += [f"export {run} --format sft --out sft.parquet"] * (removed < total)
    blocks: list[Block] = [
        TextTable(["stage", "step", "dropped", "remaining", "share"], rows),
        summary,
        f"The data is in {run}\nTry next:",
        suggestions(steps),
    ]
    figures = {"rollouts": total, "removed": removed, "kept": kept, "funnel": funnel}
    return CommandOutput(blocks, figures | {"out": str(folder.path)}, out=folder.path)
