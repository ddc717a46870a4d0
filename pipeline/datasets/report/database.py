"""The queries that a report runs: the named queries, and its own under sql/."""

from collections.abc import Iterable, Iterator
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
# What the model wrote in a rollout, of which `completion` is only the last turn.
_ALL_REPLIES = """
CREATE TEMP MACRO all_replies(turns, completion, messages) AS if(turns > 1, array_to_string([
    concat(own.content, array_to_string([one.function.arguments FOR one IN own.tool_calls], ''))
    FOR own IN messages IF own.role = 'assistant'
], ''), completion)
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

    def __init__(
        self, connection: duckdb.DuckDBPyConnection, scrubber: Scrubber, *, is_by_row: bool = False
    ) -> None:
        self._connection = connection
        self.is_by_row = is_by_row
        """The filter kept each row that passed, and not the groups that GRPO learns from."""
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
        connection.execute(_ALL_REPLIES)
        characters = "length(all_replies(turns, completion, messages))"
        length = "NULL::INTEGER" if lacks_text else characters
        length = "completion_tokens" if in_tokens else length
        connection.execute(
            f"CREATE TEMP VIEW report_answers AS SELECT *, {length} AS length "
            "FROM rollouts WHERE source <> 'demonstration'"
        )
        connection.execute(_report_sql("groups"))
        self.split = "train" if self.rows("outcomes") else "eval"
        """That of report_replies: evaluations describe only a run that has nothing else."""
        held_out = f"SELECT *, {length} AS length FROM evals WHERE eval_id NOT LIKE '%-opponent'"
        replies = "FROM report_answers" if self.split == "train" else held_out
        connection.execute(f"CREATE TEMP VIEW report_replies AS {replies}")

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
                name: self._scrubbed(name, value)
                for name, value in zip(columns, values, strict=True)
            }

    def _scrubbed(self, column: str, value: Any) -> Any:
        if column == "messages" and value:
            # A tool's result may quote any of the machine's paths and keys.
            kinds = {"assistant": "completion"}
            return [self._scrubbed(kinds.get(own["role"], "result"), own) for own in value]
        return map_strings(value, self._scrubbers.get(column, self._scrub_field))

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

    @property
    def is_unscored(self) -> bool:
        return 0 < self.total("unscored") == self.total("answers")

    @property
    def kept_for(self) -> str:
        return "kept" if self.is_by_row else "kept for GRPO and DPO"

    def outcomes(self) -> dict[str, int]:
        """Groups by what became of them, the commonest first."""
        counts: dict[str, int] = {}
        for row in self.rows("outcomes"):
            counts[row["outcome"]] = counts.get(row["outcome"], 0) + row["groups"]
        return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))

    def episodes(self) -> list[QueryRow]:
        """The rows of sql/episodes.sql, and none if every rollout is a plain answer."""
        return self.rows("episodes") if self.total("episodes") else []

    def tools(self) -> list[QueryRow]:
        """Each tool's calls in all rounds, most errors first, with its newest commonest error."""
        tools: dict[str, QueryRow] = {}
        for row in self.named("tool_errors") if self.total("episodes") else ():
            if row["split"] == self.split:
                own = tools.setdefault(row["tool"], row | {"calls": 0, "errors": 0})
                own |= {name: own[name] + row[name] for name in ("calls", "errors")}
                own["commonest"] = row["commonest"] or own["commonest"]
                own["error_rate"] = own["errors"] / own["calls"] if own["calls"] else None
        return sorted(tools.values(), key=lambda own: (-own["errors"], -own["calls"], own["tool"]))

    def newest_set(self, name: str) -> list[QueryRow]:
        """A named query's rows for its last evaluation set, as no two sets can be compared."""
        rows = self.named(name)
        return [row for row in rows if row["eval_set"] == rows[-1]["eval_set"]]


def summed(rows: Iterable[QueryRow], column: str) -> Any:
    return sum(row[column] or 0 for row in rows)


def _report_sql(name: str) -> str:
    return resources.files(__package__).joinpath("sql", f"{name}.sql").read_text(encoding="utf-8")
