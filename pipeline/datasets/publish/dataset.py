"""Writes the files of a published run: a run folder that is also a Hub dataset."""

import logging
import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq

from rollmill.pipeline.datasets.export import episodes, formats
from rollmill.pipeline.datasets.export.episodes import ExportedRuns
from rollmill.pipeline.datasets.publish.cards import CardInfo, DatasetStats, dataset_card
from rollmill.pipeline.datasets.publish.columns import CONFIGS, WHY_EMPTY
from rollmill.pipeline.datasets.publish.description import public_description, scrubber_for
from rollmill.pipeline.datasets.publish.opening import Opening
from rollmill.pipeline.datasets.publish.provenance import Origin, origins, reproduction
from rollmill.pipeline.datasets.publish.table_config import write_table
from rollmill.pipeline.datasets.publish.tables import RowSelection, ShardWriter, copy_tables
from rollmill.pipeline.durable import write_json
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.journal import has_unsealed_rows
from rollmill.pipeline.store.lineage import lineage
from rollmill.pipeline.store.policies import saved_policies
from rollmill.pipeline.store.query import query_table
from rollmill.pipeline.store.sampled import REMOVED
from rollmill.pipeline.store.sources import scan_table
from rollmill.pipeline.training.selection import CHOSEN, IS_EPISODE
from rollmill.schemas import FORMAT_VERSION
from rollmill.schemas.records import Message

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WrittenDataset:
    contents: DatasetStats
    origins: list[Origin]
    columns_with_key: list[str]
    """The columns of prompts and replies in which one of this machine's keys stands."""
    private_in_tools: list[str]
    """This machine's folders and addresses, and keys, that stand in what tools saw or gave."""


def write_dataset(
    run: RunFolder,
    staging: Path,
    name: str,
    *,
    licence: str | None,
    selection: RowSelection,
    shard_bytes: int,
) -> WrittenDataset:
    if has_unsealed_rows(run.journal):
        log.warning("%s is running or was killed: the rows it has now are published.", run.path)
    descriptions = lineage(run)
    scrubber = scrubber_for(descriptions, run.path)
    table = write_table(run, staging / "table", selection.columns, scrubber, shard_bytes)
    copied = copy_tables(run, staging, scrubber, selection, table.withheld, shard_bytes)
    if not (copy := RunFolder(staging)).parts("rollouts"):
        raise InputError(f"There is nothing to publish: {_why_empty(run, copied.removed)}.")
    as_copied = run.description() | {"format_version": FORMAT_VERSION}
    write_json(copy.description_file, public := public_description(as_copied, scrubber))
    runs, missing = ExportedRuns.of([copy]), {}
    for config, why_empty in WHY_EMPTY.items():
        if not (refusal := formats.refusal(runs, config)):
            _write_config(runs, config, staging, shard_bytes)
        if not (staging / config).exists():
            missing[config] = refusal or why_empty

    found, made = origins(descriptions, scrubber), reproduction(descriptions, scrubber)
    flags = " --include-removed" * selection.removed_rows + " --no-evals" * (not selection.evals)
    flags += "".join(f" --columns {shlex.quote(column)}" for column in selection.columns)
    flags += f" --license {licence}" * bool(licence)
    info = CardInfo(name, licence, found, made, f"rollmill publish run {name}{flags}")
    removed, versions, may_be_judged, is_scored = (
        scan_table("rollouts", copy.parts("rollouts"))
        .select(
            pl.col("removed").sum(),
            pl.col("version_end").max(),
            (pl.col("correct").is_null() & pl.col("score").is_not_null()).any(),
            (pl.col("score_kind") != "none").any(),
        )
        .collect(engine="streaming")
        .row(0)
    )
    rows = _rows(staging)
    default = next(config for config in CONFIGS if config in rows)
    opening = Opening(
        description=public,
        config=default,
        rows=rows[default],
        is_scored=is_scored,
        is_curated=public.get("command") == "curate",
        fields=table.fields,
        renamed=table.renamed,
        example_row=table.example,
        conversation=[] if table.example else _example(runs),
        has_episodes=runs.has_episodes,
    )
    contents = DatasetStats(
        rows=rows,
        missing_configs={
            config: why for config, why in missing.items() if is_scored or config != "dpo"
        },
        sft_caveat=formats.caveat(runs, "sft"),
        opening=opening,
        withheld_columns=table.withheld_names,
        funnel=query_table([copy], "funnel").to_pylist(),
        pass_rates=query_table([copy], "pass_rate").to_pylist(),
        removed_left_out=copied.removed + copied.removed_earlier,
        removed_included=removed,
        judges=_judges(copy) or (info.judges if may_be_judged else []),
        trained_policies=bool(versions or any(own.get("adapter_hash") for own in descriptions)),
    )
    for file, content in {**made.recipes, "README.md": dataset_card(info, contents)}.items():
        (staging / file).write_text(content, encoding="utf-8")
    with_key = sorted(copied.columns_with_key | table.columns_with_key)
    return WrittenDataset(contents, found, with_key, sorted(copied.private_in_tools))


def _write_config(runs: ExportedRuns, config: str, staging: Path, shard_bytes: int) -> None:
    log.info("Writing the %s config", config)
    with ShardWriter(staging / config, formats.schema_of(runs, config), shard_bytes) as shards:
        for batch in formats.record_batches(runs, config):
            shards.add(batch)
            shards.end_file_if_full()


def _example(runs: ExportedRuns) -> list[Message]:
    """The first row that is fit for SFT, or else the first; an episode or several turns, if any."""
    is_typical = IS_EPISODE if runs.has_episodes else pl.col("completion").is_not_null()
    is_typical = pl.col("turns") > 1 if runs.has_turns else is_typical
    for wanted in (CHOSEN["sft"], pl.col("status") == "ok"):
        columns = {*episodes.COLUMNS, *wanted.meta.root_names()}
        for rows in (rows for part in runs.parts for rows in part.frames(columns)):
            if len(first := rows.filter(wanted, is_typical).head(1)):
                return [*first["task_prompt"][0], *episodes.replies_of(first)[0]]
    return []


def _why_empty(run: RunFolder, removed: int) -> str:
    if removed:
        return f"curation removed all {removed:,} rows of {run.path}"
    hint = ". Add --policy to publish the policy that it trained" * bool(saved_policies(run))
    return f"{run.path} has no rollouts{hint}"


def _rows(staging: Path) -> dict[str, int]:
    rows: Counter[str] = Counter()
    for file in sorted(staging.rglob("*.parquet")):
        rows[file.relative_to(staging).parts[0]] += pq.read_metadata(file).num_rows
    del rows[REMOVED]
    return dict(rows)


def _judges(copy: RunFolder) -> list[str]:
    asked = scan_table("judgements", copy.parts("judgements")).filter(role="judge")
    return sorted(asked.select("model").unique().collect(engine="streaming")["model"].drop_nulls())
