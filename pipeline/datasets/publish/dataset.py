"""Writes the files of a published run: a run folder that is also a Hub dataset."""

import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq

from rollmill.pipeline.datasets.export import formats
from rollmill.pipeline.datasets.publish.cards import CardInfo, DatasetStats, dataset_card
from rollmill.pipeline.datasets.publish.columns import WHY_EMPTY
from rollmill.pipeline.datasets.publish.description import lineage, public_description, scrubber_for
from rollmill.pipeline.datasets.publish.provenance import Origin, origins, reproduction
from rollmill.pipeline.datasets.publish.tables import RowSelection, ShardWriter, copy_tables
from rollmill.pipeline.durable import write_json
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.journal import has_unsealed_rows
from rollmill.pipeline.store.policies import saved_policies
from rollmill.pipeline.store.query import query_table
from rollmill.pipeline.store.sampled import REMOVED
from rollmill.pipeline.store.sources import scan_table
from rollmill.schemas import FORMAT_VERSION

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WrittenDataset:
    contents: DatasetStats
    origins: list[Origin]
    columns_with_key: list[str]
    """The columns of prompts and replies in which one of this machine's keys stands."""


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
    copied = copy_tables(run, staging, scrubber, selection, shard_bytes)
    if not (copy := RunFolder(staging)).parts("rollouts"):
        raise InputError(f"There is nothing to publish: {_why_empty(run, copied.removed)}.")
    as_copied = descriptions[-1] | {"format_version": FORMAT_VERSION}
    write_json(copy.description_file, public_description(as_copied, scrubber))
    for config in WHY_EMPTY:
        log.info("Writing the %s config", config)
        with ShardWriter(staging / config, formats.SCHEMAS[config], shard_bytes) as shards:
            for batch in formats.record_batches([copy], config):
                shards.add(batch)
                shards.end_file_if_full()

    found, made = origins(descriptions, scrubber), reproduction(descriptions, scrubber)
    flags = " --include-removed" * selection.removed_rows + " --no-evals" * (not selection.evals)
    flags += f" --license {licence}" * bool(licence)
    info = CardInfo(name, licence, found, made, f"rollmill publish run {name}{flags}")
    removed, versions, may_be_judged = (
        scan_table("rollouts", copy.parts("rollouts"))
        .select(
            pl.col("removed").sum(),
            pl.col("version_end").max(),
            (pl.col("correct").is_null() & pl.col("score").is_not_null()).any(),
        )
        .collect(engine="streaming")
        .row(0)
    )
    contents = DatasetStats(
        rows=_rows(staging),
        funnel=query_table([copy], "funnel").to_pylist(),
        pass_rates=query_table([copy], "pass_rate").to_pylist(),
        removed_left_out=copied.removed + copied.removed_earlier,
        removed_included=removed,
        judges=_judges(copy) or (info.judges if may_be_judged else []),
        trained_policies=bool(versions or any(own.get("adapter_hash") for own in descriptions)),
    )
    for file, content in {**made.recipes, "README.md": dataset_card(info, contents)}.items():
        (staging / file).write_text(content, encoding="utf-8")
    return WrittenDataset(contents, found, sorted(copied.columns_with_key))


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
