"""The formats that hold each prompt once, with what a reward function needs: GRPO and verl."""

import json
import logging
import re
from collections.abc import Iterator, Sequence

import polars as pl
from pydantic import ValidationError

from rollmill.pipeline.curriculum.filter import GROUP_FILTERS
from rollmill.pipeline.datasets.export.episodes import ExportedRuns
from rollmill.pipeline.datasets.export.options import ExportOptions
from rollmill.pipeline.datasets.export.rows import RowCounts
from rollmill.pipeline.datasets.parts import ROW, TablePart, parts_of
from rollmill.pipeline.errors import as_input_error
from rollmill.pipeline.recipe.schema import FilterSettings
from rollmill.pipeline.scoring.code.suites import CallSuite, StdinSuite, suite_from
from rollmill.pipeline.store.sampled import HAS_PASS_RATE, OUTCOME, POLICY, SAMPLES, connect_sampled
from rollmill.pipeline.store.sources import RunSource
from rollmill.pipeline.training import selection

_SHARED = ("prompt_hash", "task_prompt", "answer", "env", "task_id", "level", "metadata")
_HASHES = ("prompt_hash", "task_hash")
_KEYS = {"prompt": pl.col("prompt_hash").hash(), "task": pl.concat_str(_HASHES).hash()}
_NO_KEYS = pl.DataFrame(
    schema={ROW: pl.UInt32, "part": pl.UInt32, "prompt": pl.UInt64, "task": pl.UInt64}
)
_HAS_PROMPT = {"no_text": pl.col("task_prompt").list.len() > 0}
_VERIFIER = pl.col("metadata").str.json_path_match("$.verifier")

log = logging.getLogger(__name__)

_SCANNER = json.JSONDecoder(parse_int=str, parse_float=str)
_ITEM_START = re.compile(r"[^,\s\]]")

_POLICY_COLUMNS = ("prompt_hash", "policy_id", "model")
_TASK_AND_POLICY = pl.concat_str(
    "prompt_hash", pl.coalesce("policy_id", "model", pl.lit(""))
).hash()

_TASK_TOTALS = f"""
SELECT prompt_hash, {POLICY} AS policy_id, '' AS model, {OUTCOME} AS outcome,
       count(DISTINCT hash(group_id)) FILTER (rated) AS groups,
       sum(score) FILTER (rated) AS passed, (sum({SAMPLES}) FILTER (rated))::DOUBLE AS samples,
       min(score) FILTER (rated) AS worst, max(score) FILTER (rated) AS best
FROM (SELECT *, {HAS_PASS_RATE} AS rated FROM sampled)
GROUP BY prompt_hash, {POLICY}
"""


def grpo(runs: ExportedRuns, options: ExportOptions, counts: RowCounts) -> Iterator[pl.DataFrame]:
    for rows in _tasks(runs, options, counts):
        yield counts.filter(rows, _HAS_PROMPT).rename({"task_prompt": "prompt"})


def verl(runs: ExportedRuns, options: ExportOptions, counts: RowCounts) -> Iterator[pl.DataFrame]:
    start = 0
    for tasks in grpo(runs, options, counts):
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


def _tasks(runs: ExportedRuns, options: ExportOptions, counts: RowCounts) -> Iterator[pl.DataFrame]:
    """From `tasks`, which has the payloads; from a rollout where a dataset lacks that table."""
    rollouts, tasks = runs.parts, parts_of(runs.sources, "tasks")
    if options.all_groups:
        chosen = _keys([counts.scan(part, selection.USABLE, _HASHES) for part in rollouts])
    else:
        chosen = _passing_the_filter(runs.sources, runs.by_source, counts)
    wanted = chosen.filter(pl.col("prompt").is_first_distinct())
    counts.add_left_out("same_prompt", len(chosen) - len(wanted))
    del chosen

    stored = _keys([part.frames(_HASHES) for part in tasks])
    stored = stored.filter(pl.col("task").is_first_distinct())
    stored = stored.join(wanted, on="task", how="semi", maintain_order="left")
    yield from _take(tasks, stored, (*_SHARED, "payload"))
    others = wanted.join(stored, on="task", how="anti", maintain_order="left")
    if len(others):
        log.warning("%d tasks are in no `tasks` table, so have no payload (tests).", len(others))
    for rows in _take(rollouts, others, _SHARED):
        yield rows.with_columns(payload=pl.lit(None, pl.String))


def _passing_the_filter(
    sources: Sequence[RunSource], by_source: Sequence[Sequence[TablePart]], counts: RowCounts
) -> pl.DataFrame:
    """A prompt is sampled afresh, so its task's pass rate decides, and not one group's."""
    conditions, columns = selection.USABLE | selection.NOT_PRIMED, (*_HASHES, *_POLICY_COLUMNS)
    source_of_part = pl.Series([n for n, own in enumerate(by_source) for _ in own], dtype=pl.UInt32)
    batches = [counts.scan(part, conditions, columns) for own in by_source for part in own]
    rows = _keys(batches, key=_TASK_AND_POLICY)
    if rows.is_empty():
        return rows
    rows = rows.with_columns(source=source_of_part.gather(rows["part"]))
    rows = rows.join(_task_outcomes(sources), on=["source", "key"], maintain_order="left")
    for outcome, count in rows["outcome"].value_counts().iter_rows():
        counts.add_left_out(outcome, count * (outcome != "kept"))
    return rows.filter(outcome="kept").select(_NO_KEYS.columns)


def _task_outcomes(sources: Sequence[RunSource]) -> pl.DataFrame:
    """The filter's verdict on each task, over all of one policy's samples of it.

    `outcome` is `kept` or a drop reason, by `source` (its index) and `key`.
    """
    tasks = pl.concat(_task_totals(source, number) for number, source in enumerate(sources))
    rate = (pl.col("passed").sum() / pl.col("samples").sum()).over("key").round(9)
    is_pooled = (pl.col("groups").sum().over("key") > 1) & pl.col("low").is_not_null()
    # Only the filters on scores can be applied to a task's totals. The others' verdicts stand.
    others = sorted(GROUP_FILTERS.keys() - {"too_easy", "too_hard", "no_signal"})
    outcome = (
        pl.when(~is_pooled | pl.col("outcome").is_in(others))
        .then("outcome")
        .when(rate > pl.col("high").round(9))
        .then(pl.lit("too_easy"))
        .when(rate < pl.col("low").round(9))
        .then(pl.lit("too_hard"))
        .when((pl.col("worst").min() == pl.col("best").max()).over("key"))
        .then(pl.lit("no_signal"))
        .otherwise(pl.lit("kept"))
    )
    return tasks.select("source", "key", outcome=outcome.cast(pl.Categorical))


def _task_totals(source: RunSource, number: int) -> pl.DataFrame:
    low = high = None  # bare Parquet files do not state their filter
    with as_input_error(f"Cannot read {source.path} as a run"):
        if (stated := source.description()["recipe"].get("filter")) is not None:
            settings = FilterSettings.model_validate(stated)
            low, high = settings.min_pass_rate, settings.max_pass_rate
        with connect_sampled(source) as connection:
            tasks: pl.DataFrame = connection.sql(_TASK_TOTALS).pl()
    return tasks.with_columns(
        key=_TASK_AND_POLICY,
        source=pl.lit(number, pl.UInt32),
        low=pl.lit(low, pl.Float64),
        high=pl.lit(high, pl.Float64),
    ).drop(_POLICY_COLUMNS)


def _keys(parts: Sequence[Iterator[pl.DataFrame]], **more: pl.Expr) -> pl.DataFrame:
    found = [
        rows.select(ROW, part=pl.lit(number, pl.UInt32), **_KEYS, **more)
        for number, batches in enumerate(parts)
        for rows in batches
    ]
    return pl.concat(found or [_NO_KEYS])


def _take(
    parts: Sequence[TablePart], keys: pl.DataFrame, columns: Sequence[str]
) -> Iterator[pl.DataFrame]:
    for number, part in enumerate(parts):
        yield from part.take(columns, keys.filter(part=number).select(ROW))


def _with_tests_as_answer(rows: pl.DataFrame) -> pl.DataFrame:
    if not (rows["ability"] == "code").any():
        return rows
    cells = [
        split_off_tests(answer, payload) if ability == "code" else (answer, payload)
        for ability, answer, payload in rows.select("ability", "answer", "payload").iter_rows()
    ]
    schema = {"answer": pl.String, "payload": pl.String}
    return rows.with_columns(pl.DataFrame(cells, schema, orient="row"))


def split_off_tests(answer: str | None, payload: str | None) -> tuple[str | None, str | None]:
    """A code task's tests as verl's `ground_truth`, and the rest of the payload.

    Values are copied as text, to stay exact.
    """
    rest = json.loads(payload or "{}")
    try:
        suite = suite_from(rest.pop("tests"))
    except (KeyError, ValidationError):  # a user's environment, with a payload of its own
        return answer, payload
    if isinstance(suite, StdinSuite):
        inputs, outputs = zip(*suite.cases, strict=True)
        truth = json.dumps({"inputs": inputs, "outputs": outputs})
    elif isinstance(suite, CallSuite):
        truth = _calls(suite)
    else:  # verl has no form for test code
        truth = suite.model_dump_json()
    return truth, json.dumps(rest, ensure_ascii=False) if rest else None


def _calls(suite: CallSuite) -> str:
    inputs = [arguments for arguments, _ in suite.cases]
    outputs = [results[0] for _, results in suite.cases]
    # Two results are APPS's, with and without a list around them; only its own form says so.
    if all(len(results) == 1 for _, results in suite.cases):
        inputs = [json.dumps("\n".join(_items(arguments))) for arguments in inputs]
        outputs = [json.dumps(result) for result in outputs]
    lists = f'"inputs": [{", ".join(inputs)}], "outputs": [{", ".join(outputs)}]'
    return f'{{"fn_name": {json.dumps(suite.function)}, {lists}}}'


def _items(array: str) -> Iterator[str]:
    end = array.index("[") + 1
    while item := _ITEM_START.search(array, end):
        _, end = _SCANNER.raw_decode(array, item.start())
        yield array[item.start() : end]
