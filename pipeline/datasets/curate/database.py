"""The DuckDB database in which curation's steps mark rows. It spills to disk.

A `row_id` is a row's position among all the parents' rows, and a `seq` is a group's.

    rollouts, tasks, ...   views of the parents' files, with `_row_id` and `_parent`
    row_info               the few small columns that most steps need
    removals               row_id, reason
    remaining_rows         the `row_info` of the rows that are not removed
    outcomes               each row's marks as they would be stored; see `refilter_groups`
"""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any

import duckdb
import polars as pl

from rollmill.pipeline.curriculum.filter import GROUP_FILTERS, FilterColumns, filter_group
from rollmill.pipeline.datasets.curate import episodes
from rollmill.pipeline.datasets.curate.parents import Parent
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.inputs.cell_types import NOTES
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.store.views import interruptible, older_columns, quoted, stretches, union
from rollmill.schemas.tables import SCHEMAS

_MEMORY_LIMIT = "600MB"
_MAX_THREADS = 4  # each needs its own share of the memory
_TEXT_BATCH_BYTES = 2 << 20
_BATCH_ROWS = 1 << 16
_BATCH_GROUPS = 1 << 15

# The tasks of a game share their prompt, and differ in what the model has to find out.
# By `own_task`, two rows of a file are two tasks even if they give one prompt. An import does not
# know its tasks, and may have made one of each group.
_INDEX = f"""
CREATE TABLE groups AS
SELECT *, row_number() OVER (ORDER BY first) - 1 AS seq
FROM (
    SELECT _parent, group_id, min(_row_id) AS first, max(_row_id) AS last, count(*) AS size,
           if(bool_or({episodes.IS_EPISODE_SQL}), min(task_hash), NULL) AS episode_task
    FROM rollouts GROUP BY ALL
);
CREATE TABLE row_info AS
SELECT _row_id AS row_id, seq, _parent AS parent, status = 'ok' AS ok, score, score_kind, kept,
       drop_reason, env, level, source = 'demonstration' AS is_demonstration,
       md5_number(coalesce(episode_task, prompt_hash)) AS task,
       if(source = 'imported', task, md5_number(task_hash)) AS own_task
FROM rollouts JOIN groups USING (_parent, group_id);
CREATE TABLE removals AS
SELECT _row_id AS row_id, NULL::VARCHAR AS reason FROM rollouts WHERE removed;
CREATE VIEW remaining_rows AS FROM row_info ANTI JOIN removals USING (row_id);
"""
_SCATTERED = """
SELECT _parent, group_id FROM groups WHERE last - first >= size OR group_id IS NULL
ORDER BY first LIMIT 1
"""

_REST_OF_TOUCHED_GROUPS = f"""
SELECT seq, parent, {", ".join(f"rollouts.{name}" for name in FilterColumns._fields)}
FROM remaining_rows JOIN rollouts ON row_id = _row_id
WHERE seq IN (SELECT seq FROM row_info JOIN removals USING (row_id) WHERE reason IS NOT NULL)
  AND list_contains({{parents}}, parent)
ORDER BY seq
"""
# A group that was dropped for a reason that is not the filter's, such as staleness, stays dropped.
_OUTCOMES = """
CREATE OR REPLACE VIEW outcomes AS
SELECT
    row_id, seq, ok, task, env, level,
    removals.row_id IS NOT NULL AS removed,
    verdicts.seq IS NOT NULL AND ok AND (
        row_info.kept OR row_info.drop_reason IN ({filter_reasons})
    ) AS follows_verdict,
    CASE WHEN removed THEN coalesce(removals.reason, row_info.drop_reason)
         WHEN follows_verdict THEN verdicts.reason
         ELSE row_info.drop_reason
    END AS drop_reason,
    CASE WHEN removed THEN false
         WHEN follows_verdict THEN verdicts.reason IS NULL
         ELSE row_info.kept
    END AS kept
FROM row_info LEFT JOIN removals USING (row_id) LEFT JOIN verdicts USING (seq)
"""


class CurationDatabase:
    def __init__(
        self, connection: duckdb.DuckDBPyConnection, parents: Sequence[Parent], scratch: Path
    ) -> None:
        self.connection, self.parents, self.scratch = connection, parents, scratch
        self.num_rows = sum(parent.rows() for parent in parents)
        self.keeps_passed = False
        """Only rows that passed remain, and each is kept whatever is left of its group."""
        for table in SCHEMAS:
            self._add_view(table)

    @cached_property
    def has_episodes(self) -> bool:
        """If not, no step reads `messages`, which says nothing more and is slow to read."""
        return bool(self.count(f"SELECT count(*) FROM rollouts WHERE {episodes.IS_EPISODE_SQL}"))

    def index(self) -> None:
        self.connection.execute(_INDEX)
        for number, group in self.connection.execute(_SCATTERED).fetchall():
            raise InputError(
                f"In {self.parents[number].source.path}, the rows of the group {group} do not lie "
                "together. Sort the rows by group_id first."
            )
        self.connection.execute("DROP TABLE groups")

    def remove(self, reason: str, row_ids: str, parameters: dict[str, Any] | None = None) -> None:
        """`row_ids` is a query with one column. A row keeps the first reason that it gets."""
        self.connection.execute(
            f"""
            INSERT INTO removals SELECT DISTINCT row_id, $reason
            FROM ({row_ids}) AS found(row_id) ANTI JOIN removals USING (row_id)
            """,
            {"reason": reason, **(parameters or {})},
        )

    def remove_ids(self, reason: str, row_ids: Iterator[pl.Series]) -> None:
        self.connection.execute("CREATE TABLE found (row_id BIGINT)")
        for some in row_ids:
            self.append("found", some.to_frame())
        self.remove(reason, "FROM found")
        self.connection.execute("DROP TABLE found")

    def append(self, table: str, rows: pl.DataFrame) -> None:
        if len(rows):
            self.connection.from_arrow(rows.to_arrow()).insert_into(table)

    def count(self, query: str) -> int:
        [(count,)] = self.connection.execute(query).fetchall()
        return int(count)

    def stream(self, query: str) -> Iterator[pl.DataFrame]:
        """On a connection of its own, so that the caller may write meanwhile."""
        with self.connection.cursor() as cursor:
            for batch in cursor.sql(query).to_arrow_reader(_BATCH_ROWS):
                yield pl.DataFrame(batch)

    def json_keys(self, table: str, column: str) -> list[str]:
        keys = f"SELECT DISTINCT unnest(json_keys({column})) AS key FROM {table} ORDER BY key"
        return [key for (key,) in self.connection.execute(keys).fetchall() if key != NOTES]

    def frames(self, title: str, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        """Every row's `row_id` and these columns, a few megabytes at a time."""
        row_id = 0
        with Progress(title, self.num_rows, "rollouts") as progress:
            for batch in (b for own in self.parents for b in own.batches("rollouts", columns)):
                step = max(1, len(batch) * _TEXT_BATCH_BYTES // max(1, batch.nbytes))
                for rows in pl.DataFrame(batch).iter_slices(step):
                    yield rows.with_columns(row_id=pl.int_range(row_id, row_id + len(rows)))
                    row_id += len(rows)
                progress.update(row_id)

    def texts(self, title: str, *columns: str) -> Iterator[pl.DataFrame]:
        """The `frames` of `completion` and these columns, with any episodes as text."""
        if not self.has_episodes:
            return self.frames(title, ["completion", *columns])
        frames = self.frames(title, ["completion", *columns, *episodes.COLUMNS])
        return map(episodes.with_episode_texts, frames)

    def _add_view(self, table: str) -> None:
        files = [(n, part) for n, own in enumerate(self.parents) for part in own.files[table]]
        if files:
            starts = list(itertools.accumulate((part.rows for _, part in files), initial=0))
            older = {str(part.path): older_columns(table, str(part.path)) for _, part in files}
            file, virtual = "file_index::BIGINT + 1", "file_index, file_row_number"
            select = union(
                f"""
                SELECT * EXCLUDE ({virtual}),
                       {starts}[{first} + {file}] + file_row_number AS _row_id,
                       {[number for number, _ in files]}[{first} + {file}] AS _parent
                FROM ({query})
                """
                for first, query in stretches(table, older, virtual)
            )
        else:
            self.connection.from_arrow(SCHEMAS[table].empty_table()).to_table(f"no_{table}")
            select = f"SELECT *, 0 AS _row_id, 0 AS _parent FROM no_{table}"
        self.connection.execute(f"CREATE VIEW {table} AS {select}")


@contextmanager
def open_database(parents: Sequence[Parent], scratch: Path) -> Iterator[CurationDatabase]:
    config: dict[str, Any] = {
        "memory_limit": _MEMORY_LIMIT,
        "temp_directory": str(scratch / "spill"),
        "threads": min(os.cpu_count() or 1, _MAX_THREADS),
        "preserve_insertion_order": False,
        # A condition may come from someone else's recipe, and must not reach the network.
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
    }
    with duckdb.connect(config=config) as connection:
        try:
            with interruptible(connection):
                connection.execute("SET enable_progress_bar = false")
                connection.execute("SET enable_external_file_cache = false")
                yield CurationDatabase(connection, parents, scratch)
        except duckdb.Error as error:
            raise RollmillError(f"Curation failed: {error}") from error


def refilter_groups(db: CurationDatabase) -> None:
    """Updates `outcomes`: each group that lost rows goes through its own run's filter again."""
    db.connection.execute("CREATE OR REPLACE TABLE verdicts (seq BIGINT, reason VARCHAR)")
    schema = {"seq": pl.Int64, "reason": pl.String}
    if db.keeps_passed:
        db.connection.execute("INSERT INTO verdicts SELECT DISTINCT seq, NULL FROM remaining_rows")
    else:
        verdicts = _verdicts(db)
        while some := list(itertools.islice(verdicts, _BATCH_GROUPS)):
            db.append("verdicts", pl.DataFrame(some, schema, orient="row"))
    reasons = ", ".join(map(quoted, [*GROUP_FILTERS, "error"]))
    db.connection.execute(_OUTCOMES.format(filter_reasons=reasons))


def _verdicts(db: CurationDatabase) -> Iterator[tuple[int, str | None]]:
    filters = [parent.filter for parent in db.parents]
    by_group = [number for number, own in enumerate(filters) if own.keep == "signal"]
    touched = _REST_OF_TOUCHED_GROUPS.format(parents=by_group)
    rows = (row for frame in db.stream(touched) for row in frame.iter_rows())
    for (seq, parent), members in itertools.groupby(rows, itemgetter(0, 1)):
        _, reason = filter_group([FilterColumns(*row[2:]) for row in members], filters[parent])
        yield seq, reason
