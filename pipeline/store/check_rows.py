"""The rules that hold between rows. DuckDB reads only the ids, and spills what does not fit."""

from collections.abc import Iterator, Sequence

import duckdb

_SHORT_GROUPS = """
SELECT max(file), group_id FROM {table} GROUP BY group_id
HAVING count(*) > min(group_size) OR (count(*) < max(group_size) AND NOT {may_be_short})
    OR min(file) <> max(file) OR min(group_seq) <> max(group_seq)
"""
_REPEATS = "SELECT max(file), {id} FROM {table} GROUP BY {id} HAVING count(*) > 1"
_SHARED_PLACES = """
SELECT max(file), group_seq FROM rollouts GROUP BY group_seq HAVING min(group_id) <> max(group_id)
"""
_FIRST_IN_EACH_FILE = (
    "SELECT file, min(id) FROM ({}) AS found(file, id) GROUP BY file ORDER BY file"
)
_NEWEST_VERSION = """
SELECT coalesce(max(version), 0) FROM metrics WHERE stage IN ('round', 'train') AND step IS NULL
"""
WITHOUT_TASK = """
SELECT * FROM (FROM rollouts UNION ALL BY NAME FROM evals) ANTI JOIN tasks USING (task_hash)
"""


def row_faults(
    database: duckdb.DuckDBPyConnection, run_id: str | None, *, may_be_short: bool
) -> Iterator[tuple[str, int, str]]:
    """A table, the number of its file that is at fault (of two, the later), and the fault."""
    rules: list[tuple[str, str, str, Sequence[str]]] = []
    for table in ("rollouts", "evals"):
        repeats = _REPEATS.format(table=table, id="rollout_id")
        groups = _SHORT_GROUPS.format(table=table, may_be_short=may_be_short)
        rules.append((table, repeats, "repeats the rollout {}", ()))
        rules.append((table, groups, "has a group that is not whole, {}", ()))
    rules.append(("rollouts", _SHARED_PLACES, "repeats the group_seq {}", ()))
    tasks = _REPEATS.format(table="tasks", id="task_hash")
    rules.append(("tasks", tasks, "repeats the task {}", ()))
    for table in ("rollouts", "evals", "tasks", "judgements", "metrics") if run_id else ():
        foreign = f"SELECT file, run_id FROM {table} WHERE run_id IS DISTINCT FROM ?"
        rules.insert(0, (table, foreign, "has rows of another run, {}", [str(run_id)]))
    for table, sql, fault, values in rules:
        for file, example in database.execute(_FIRST_IN_EACH_FILE.format(sql), values).fetchall():
            yield table, file, fault.format(example)


def count_lost_tasks(database: duckdb.DuckDBPyConnection) -> int:
    [(count,)] = database.sql(f"SELECT count(DISTINCT task_hash) FROM ({WITHOUT_TASK})").fetchall()
    return int(count)


def newest_finished_version(database: duckdb.DuckDBPyConnection) -> int:
    return int(database.sql(_NEWEST_VERSION).fetchall()[0][0])
