"""The queries that a report runs: the named queries, and its own under sql/."""

from collections.abc import Iterator
from importlib import resources
from typing import Any

import duckdb

from rollmill.pipeline.datasets.publish.scrubber import Scrubber, map_strings
from rollmill.pipeline.store.query import named_queries

QueryRow = dict[str, Any]

_TOKENS_ARE_KNOWN = """
SELECT 2 * count(completion_tokens) >= count(*) FILTER (status = 'ok')
FROM (SELECT completion_tokens, status FROM rollouts WHERE source <> 'demonstration'
      UNION ALL SELECT completion_tokens, status FROM evals)
"""
_LACKS_TEXT = "SELECT EXISTS (FROM with_removed WHERE removed AND len(task_prompt) = 0)"
# By the column's name in any query. Every other column is treated as a task's own field.
_MESSAGES = ("error", "format_error", "commonest", "message")
_NAMES = ("env", "drop_reason", "outcome", "step", "warning")
_DATA = ("task_prompt", "completion", "answer", "given_answer", "reply", "verdict")


class ReportDatabase:
    """Each query runs once. The rows of each are few, however large the run.

    `connection` is one of `connect_sampled`. Text is scrubbed as it is read, before it is clipped.
    """

    def __init__(self, connection: duckdb.DuckDBPyConnection, scrubber: Scrubber) -> None:
        self._connection = connection
        self._scrubbers = dict.fromkeys(_MESSAGES, scrubber.message)
        self._scrubbers |= dict.fromkeys(_NAMES, scrubber.name)
        self._scrubbers |= dict.fromkeys(_DATA, scrubber.known)
        self._scrub_field = scrubber.field
        self._named = named_queries()
        self._cache: dict[str, list[QueryRow]] = {}
        [(in_tokens,)] = connection.execute(_TOKENS_ARE_KNOWN).fetchall()
        self.length_unit = "tokens" if in_tokens else "characters"
        [(lacks_text,)] = connection.execute(_LACKS_TEXT).fetchall()
        self.lacks_text = bool(lacks_text)
        """Of removed rows, so the text that there is says nothing of what was sampled."""
        length = "NULL::INTEGER" if lacks_text else "length(completion)"
        length = "completion_tokens" if in_tokens else length
        connection.execute(
            f"CREATE TEMP VIEW report_answers AS SELECT *, {length} AS length "
            "FROM rollouts WHERE source <> 'demonstration'"
        )
        connection.execute(_report_sql("groups"))
        replies = "report_answers" if self.rows("outcomes") else "evals"
        connection.execute(
            f"CREATE TEMP VIEW report_replies AS SELECT round, finish_reason, correct, "
            f"{length} AS length FROM {replies}"
        )

    def rows(self, name: str, **parameters: object) -> list[QueryRow]:
        if parameters:
            return self._fetch(_report_sql(name), parameters)
        if name not in self._cache:
            self._cache[name] = self._fetch(_report_sql(name))
        return self._cache[name]

    def named(self, name: str) -> list[QueryRow]:
        if (key := f"queries/{name}") not in self._cache:
            self._cache[key] = self._fetch(self._named[name])
        return self._cache[key]

    def _fetch(self, sql: str, parameters: object = None) -> list[QueryRow]:
        return list(self.stream(sql, parameters))

    def stream(self, sql: str, parameters: object = None) -> Iterator[QueryRow]:
        cursor = self._connection.execute(sql, parameters)
        columns = [column[0] for column in cursor.description]
        while values := cursor.fetchone():
            yield {
                name: map_strings(value, self._scrubbers.get(name, self._scrub_field))
                for name, value in zip(columns, values, strict=True)
            }

    def funnel(self) -> list[QueryRow]:
        """The one query about what was selected, and not about what was sampled."""
        if "funnel" not in self._cache:
            funnel = self._named["funnel"].rstrip().removesuffix(";")
            selected = f"WITH rollouts AS NOT MATERIALIZED (FROM with_removed) FROM ({funnel})"
            self._cache["funnel"] = self._fetch(selected)
        return self._cache["funnel"]

    def total(self, name: str, *, held_out: bool | None = None) -> int:
        """A count of sql/totals.sql: over the answers for training, those held out, or both."""
        return sum(row[name] for row in self.rows("totals") if held_out in (None, row["held_out"]))

    def outcomes(self) -> dict[str, int]:
        """Groups by what became of them, the commonest first."""
        counts: dict[str, int] = {}
        for row in self.rows("outcomes"):
            counts[row["outcome"]] = counts.get(row["outcome"], 0) + row["groups"]
        return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))

    def newest_set(self, name: str) -> list[QueryRow]:
        """A named query's rows for its last evaluation set, as no two sets can be compared."""
        rows = self.named(name)
        return [row for row in rows if row["eval_set"] == rows[-1]["eval_set"]]


def _report_sql(name: str) -> str:
    return resources.files(__package__).joinpath("sql", f"{name}.sql").read_text(encoding="utf-8")
