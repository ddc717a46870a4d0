"""`rollmill curate`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rollmill.flows.display import Block, Commands, Table
from rollmill.flows.jobs.outcome import Outcome
from rollmill.flows.typed import program, shown
from rollmill.pipeline.datasets.curate.curate import curate
from rollmill.pipeline.datasets.curate.settings import resolve_settings
from rollmill.pipeline.recipe.files import parse_value
from rollmill.pipeline.run.opening import folder_for
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.query import named_queries
from rollmill.pipeline.store.run_settings import Invocation
from rollmill.pipeline.store.sources import open_sources
from rollmill.pipeline.store.views import connect

_EvaluationSet = str | Path | Mapping[str, Any]


def job(
    runs: str | Path | Sequence[str | Path],
    *,
    out: str | Path | None = None,
    recipe: str | Path | None = None,
    where: str | Sequence[str] | None = None,
    min_pass_rate: float | None = None,
    max_pass_rate: float | None = None,
    overlap: _EvaluationSet | Sequence[_EvaluationSet] | None = None,
    cut_off: bool | None = None,
    max_reply_tokens: int | None = None,
    max_reply_chars: int | None = None,
    looping: bool | None = None,
    copied_groups: bool | None = None,
    exact_duplicates: bool | None = None,
    near_duplicates: bool | None = None,
    similarity: float | None = None,
    max_groups_per_task: int | None = None,
    max_per_task: int | None = None,
    balance: str | Sequence[str] | None = None,
    seed: int | None = None,
    set: Mapping[str, Any] | None = None,
) -> Outcome:
    """Makes a new run from run folders or Hub datasets, in which every removed row says why.

    Each step's parameter sets the field of that name in the `curate:` section of `recipe`. With
    no step, those in the first run's recipe are used, or else `cut_off`, `looping` and
    `copied_groups`. The figures are `rollouts`, `removed`, `kept`, `funnel` and `out`.
    """
    steps = {
        "where": where,
        "min_pass_rate": min_pass_rate,
        "max_pass_rate": max_pass_rate,
        "overlap": None if overlap is None else [_as_source(own) for own in _several(overlap)],
        "cut_off": cut_off,
        "max_reply_tokens": max_reply_tokens,
        "max_reply_chars": max_reply_chars,
        "looping": looping,
        "copied_groups": copied_groups,
        "exact_duplicates": exact_duplicates,
        "near_duplicates": near_duplicates,
        "similarity": similarity,
        "max_groups_per_task": max_groups_per_task,
        "max_per_task": max_per_task,
        "balance": balance,
        "seed": seed,
    }
    flags = {f"curate.{name}": value for name, value in steps.items() if value is not None}
    sources, folder = open_sources(_several(runs)), folder_for(out, Invocation("curate"))
    fields = {**(set or {}), **flags}
    settings = resolve_settings(str(recipe) if recipe else None, fields, sources, folder)
    curate(sources, settings, folder)
    return _outcome(folder)


def _several(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | Path | Mapping) else list(value)


def _as_source(given: _EvaluationSet) -> Any:
    if isinstance(given, Mapping):
        return {name: str(own) if isinstance(own, Path) else own for name, own in given.items()}
    return parse_value(text) if (text := str(given)).startswith("{") else text


def _outcome(folder: RunFolder) -> Outcome:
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
    else:
        summary += (
            f" Of the other {total - removed:,}, {kept:,} are kept for GRPO and DPO, "
            "and SFT takes every right answer."
        )
    run = shown(folder.path)
    steps = [f"query {run} 'SELECT drop_reason, completion FROM rollouts WHERE removed LIMIT 5'"]
    steps += [f"report {run} --out report.html"]
    steps += [f"export {run} --format sft --out sft.parquet"] * (removed < total)
    blocks: list[Block] = [
        Table(["stage", "step", "dropped", "remaining", "share"], rows),
        summary,
        f"The data is in {run}\nTry next:",
        Commands([f"{program()} {step}" for step in steps]),
    ]
    figures = {"rollouts": total, "removed": removed, "kept": kept, "funnel": funnel}
    return Outcome(blocks, figures | {"out": str(folder.path)}, out=folder.path)
