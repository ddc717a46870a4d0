"""The shapes that hold each prompt once, with what a reward function needs: GRPO and verl."""

import logging
from collections.abc import Iterator, Sequence

import polars as pl

from rollmill.pipeline.datasets.export import band
from rollmill.pipeline.datasets.export.choosing import RowCounts
from rollmill.pipeline.datasets.export.options import ExportOptions
from rollmill.pipeline.datasets.export.parts import ROW, Part, parts_of
from rollmill.pipeline.datasets.export.verl_tests import apart_from_tests
from rollmill.pipeline.store.sources import RunSource
from rollmill.pipeline.training import selection

log = logging.getLogger(__name__)

_SHARED = ("prompt_hash", "task_prompt", "answer", "env", "task_id", "level", "metadata")
_HASHES = ("prompt_hash", "task_hash")
_KEYS = {"prompt": pl.col("prompt_hash").hash(), "task": pl.concat_str(_HASHES).hash()}
_NO_KEYS = pl.DataFrame(
    schema={ROW: pl.UInt32, "part": pl.UInt32, "prompt": pl.UInt64, "task": pl.UInt64}
)
_HAS_PROMPT = {"no_text": pl.col("task_prompt").list.len() > 0}
_VERIFIER = pl.col("metadata").str.json_path_match("$.verifier")


def grpo(
    sources: Sequence[RunSource], options: ExportOptions, tally: RowCounts
) -> Iterator[pl.DataFrame]:
    for rows in _tasks(sources, options, tally):
        yield tally.sift(rows, _HAS_PROMPT).rename({"task_prompt": "prompt"})


def verl(
    sources: Sequence[RunSource], options: ExportOptions, tally: RowCounts
) -> Iterator[pl.DataFrame]:
    start = 0
    for tasks in grpo(sources, options, tally):
        kind = pl.coalesce(_VERIFIER, pl.col("env").replace("infinite-math", "math"))
        rows = _with_tests_as_answer(tasks.with_columns(ability=kind))
        has_truth = pl.col("answer").is_not_null()
        yield rows.with_row_index("index", start).select(
            *("prompt_hash", "prompt", "ability"),
            data_source=pl.lit(options.data_source) if options.data_source else "env",
            reward_model=pl.struct(
                style=pl.when(has_truth).then(pl.lit("rule")).otherwise(pl.lit("model")),
                ground_truth=pl.col("answer").fill_null(""),
            ),
            extra_info=pl.struct("index", "task_id", "level", "metadata", "payload"),
        )
        start += len(rows)


def _with_tests_as_answer(rows: pl.DataFrame) -> pl.DataFrame:
    if not (rows["ability"] == "code").any():
        return rows
    cells = [
        apart_from_tests(answer, payload) if ability == "code" else (answer, payload)
        for ability, answer, payload in rows.select("ability", "answer", "payload").iter_rows()
    ]
    schema = {"answer": pl.String, "payload": pl.String}
    return rows.with_columns(pl.DataFrame(cells, schema, orient="row"))


def _tasks(
    sources: Sequence[RunSource], options: ExportOptions, tally: RowCounts
) -> Iterator[pl.DataFrame]:
    """From `tasks`, which has the payloads; from a rollout where a dataset lacks that table."""
    by_source = [parts_of([source], "rollouts") for source in sources]
    rollouts, tasks = [part for own in by_source for part in own], parts_of(sources, "tasks")
    if options.all_groups:
        chosen = _keys([tally.chosen(part, selection.USABLE, _HASHES) for part in rollouts])
    else:
        chosen = _in_band(sources, by_source, tally)
    wanted = chosen.filter(pl.col("prompt").is_first_distinct())
    tally.leave_out("same_prompt", len(chosen) - len(wanted))
    del chosen

    stored = _keys([part.frames(_HASHES) for part in tasks])
    stored = stored.filter(pl.col("task").is_first_distinct())
    stored = stored.join(wanted, on="task", how="semi", maintain_order="left")
    yield from _picked(tasks, stored, (*_SHARED, "payload"))
    others = wanted.join(stored, on="task", how="anti", maintain_order="left")
    if len(others):
        log.warning("%d tasks are in no `tasks` table, so have no payload (tests).", len(others))
    for rows in _picked(rollouts, others, _SHARED):
        yield rows.with_columns(payload=pl.lit(None, pl.String))


def _in_band(
    sources: Sequence[RunSource], by_source: Sequence[Sequence[Part]], tally: RowCounts
) -> pl.DataFrame:
    """A prompt is sampled afresh, so its task's pass rate decides, and not one group's."""
    conditions, columns = selection.USABLE | selection.NOT_PRIMED, (*_HASHES, *band.COLUMNS)
    source_of_part = pl.Series([n for n, own in enumerate(by_source) for _ in own], dtype=pl.UInt32)
    batches = [tally.chosen(part, conditions, columns) for own in by_source for part in own]
    rows = _keys(batches, key=band.TASK_AND_POLICY)
    if rows.is_empty():
        return rows
    rows = rows.with_columns(source=source_of_part.gather(rows["part"]))
    rows = rows.join(band.task_outcomes(sources), on=["source", "key"], maintain_order="left")
    for outcome, count in rows["outcome"].value_counts().iter_rows():
        tally.leave_out(outcome, count * (outcome != "kept"))
    return rows.filter(outcome="kept").select(_NO_KEYS.columns)


def _keys(parts: Sequence[Iterator[pl.DataFrame]], **more: pl.Expr) -> pl.DataFrame:
    found = [
        rows.select(ROW, part=pl.lit(number, pl.UInt32), **_KEYS, **more)
        for number, batches in enumerate(parts)
        for rows in batches
    ]
    return pl.concat(found or [_NO_KEYS])


def _picked(
    parts: Sequence[Part], keys: pl.DataFrame, columns: Sequence[str]
) -> Iterator[pl.DataFrame]:
    for number, part in enumerate(parts):
        yield from part.picked(columns, keys.filter(part=number).select(ROW))
