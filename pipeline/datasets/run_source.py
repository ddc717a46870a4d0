"""A run folder as a source of tasks: its table becomes a temporary Parquet file."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.pipeline.datasets.table.table import (
    RunTable,
    TableOptions,
    as_batch,
    in_batches,
    open_table,
)
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.hub import has_card_with_splits
from rollmill.pipeline.inputs.source import PARENT_COLUMN, Source
from rollmill.pipeline.paths import expanded
from rollmill.pipeline.recipe.files import Tree
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.journal import has_unsealed_rows
from rollmill.pipeline.store.lineage import CHAIN, CHAIN_FILE, SOURCE_RUN, column_prefix, lineage

log = logging.getLogger(__name__)


def read_runs(recipe: Recipe, out: RunFolder | None, cleanup: ExitStack) -> Tree:
    """Makes readable the recipe's sources that are runs. Returns run.json's keys about them."""
    tasks: Source | None = getattr(recipe.env, "tasks", None)
    described: Tree = {}
    for source in (tasks, recipe.evaluation.file):
        if not (isinstance(source, Source) and (run := run_of(source))):
            continue
        if out is not None and run.path.resolve() == out.path.resolve():
            raise InputError("A run cannot take its tasks from itself. Choose another --out.")
        if source.table is None:
            scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rollmill-"))
            _write_table(run, source, file := Path(scratch, "rows.parquet"))
            source.read_from(file)
        if source is tasks:
            described = {SOURCE_RUN: run.description()["run_id"], CHAIN: lineage(run)}
    return described


def run_of(source: Source) -> RunFolder | None:
    """A published run is read as the dataset that its card describes, as it is from the Hub."""
    path = expanded(source.path)
    if "://" in source.path or not path.is_dir():
        return None
    if (path / CHAIN_FILE).is_file():
        steps = ", ".join(sorted(own.parent.name for own in path.glob("*/run.json")))
        raise InputError(f"{source.path} is a chain. Name the folder of one of its steps: {steps}.")
    is_run = RunFolder(path).is_run() and not has_card_with_splits(path)
    return RunFolder.existing(path) if is_run else None


@contextmanager
def open_source_table(run: RunFolder, source: Source) -> Iterator[RunTable]:
    """A column's name does not depend on which rows the run has so far."""
    options = TableOptions(
        where=source.where,
        explode=source.explode,
        only="answered" if source.all_rows else "passed",
        users_prefix=column_prefix(run),
    )
    try:
        with open_table([run], options) as table:
            yield table
    except InputError as error:
        error.args = (str(error).replace("--where", "`where`").replace("--explode", "`explode`"),)
        raise


def _write_table(run: RunFolder, source: Source, file: Path) -> None:
    if has_unsealed_rows(run.journal):
        log.warning("%s is running or was killed: the rows it has now are the tasks.", source.path)
    count = 0
    with open_source_table(run, source) as table:
        schema = table.schema.append(pa.field(PARENT_COLUMN, pa.string()))
        with pq.ParquetWriter(file, schema, compression="zstd") as writer:
            for rows in in_batches(table.rows()):
                ids = [row.rollout["rollout_id"] for row in rows]
                batch = as_batch(rows, table.schema)
                writer.write_batch(batch.append_column(schema.field(-1), pa.array(ids, "string")))
                count += len(rows)
        left_out = ", ".join(f"{n:,} {why}" for why, n in table.left_out.most_common() if n)
    if not count:
        raise InputError(
            f"{source.path} has no row to make a task of. Left out: {left_out or 'none'}."
        )
    log.info(
        "%s gives %s rows%s", source.path, f"{count:,}", left_out and f". Left out: {left_out}"
    )
