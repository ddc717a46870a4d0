"""The questions that a report asks of a run: the named queries, and its own under sql/."""

from importlib import resources
from typing import Any

import duckdb

from rollmill.pipeline.store.query import named_queries

Row = dict[str, Any]

_TOKENS_ARE_KNOWN = """
SELECT 2 * count(completion_tokens) >= count(*) FILTER (status = 'ok')
FROM (SELECT completion_tokens, status FROM rollouts WHERE source <> 'demonstration'
      UNION ALL SELECT completion_tokens, status FROM evals)
"""


class Database:
    """Each query runs once. The rows of each are few, however large the run."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self.connection = connection
        self._named = named_queries()
        self._answers: dict[str, list[Row]] = {}
        [(in_tokens,)] = connection.execute(_TOKENS_ARE_KNOWN).fetchall()
        self.length_unit = "tokens" if in_tokens else "characters"
        length = "completion_tokens" if in_tokens else "length(completion)"
        connection.execute(
            f"CREATE TEMP VIEW report_answers AS SELECT *, {length} AS length "
            "FROM rollouts WHERE source <> 'demonstration'"
        )
        connection.execute(_own("groups"))
        replies = "report_answers" if self.rows("outcomes") else "evals"
        connection.execute(
            f"CREATE TEMP VIEW report_replies AS SELECT round, finish_reason, correct, "
            f"{length} AS length FROM {replies}"
        )

    def rows(self, name: str, **parameters: object) -> list[Row]:
        if parameters:
            return self.ask(_own(name), parameters)
        if name not in self._answers:
            self._answers[name] = self.ask(_own(name))
        return self._answers[name]

    def named(self, name: str) -> list[Row]:
        if (key := f"queries/{name}") not in self._answers:
            self._answers[key] = self.ask(self._named[name])
        return self._answers[key]

    def ask(self, sql: str, parameters: object = None) -> list[Row]:
        cursor = self.connection.execute(sql, parameters)
        columns = [column[0] for column in cursor.description]
        return [dict(zip(columns, values, strict=True)) for values in cursor.fetchall()]

    def total(self, name: str, *, held_out: bool | None = None) -> int:
        """A count of sql/totals.sql: over the answers for training, those held out, or both."""
        return sum(row[name] for row in self.rows("totals") if held_out in (None, row["held_out"]))

    def outcomes(self) -> dict[str, int]:
        """Groups by what became of them, the commonest first."""
        counts: dict[str, int] = {}
        for row in self.rows("outcomes"):
            counts[row["outcome"]] = counts.get(row["outcome"], 0) + row["groups"]
        return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))

    def newest_set(self, name: str) -> list[Row]:
        """A named query's rows for its last evaluation set, as no two sets can be compared."""
        rows = self.named(name)
        return [row for row in rows if row["eval_set"] == rows[-1]["eval_set"]]


def _own(name: str) -> str:
    return resources.files(__package__).joinpath("sql", f"{name}.sql").read_text(encoding="utf-8")
