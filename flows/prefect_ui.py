"""What a flow shows in Prefect's UI: our log, and each result as a Markdown artifact."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prefect.artifacts import create_markdown_artifact
from prefect.logging.handlers import APILogHandler

from rollmill.flows.display import Block, Commands, Table, as_markdown
from rollmill.flows.prefect_keys import without_keys


def show(name: str, blocks: list[Block], key: str, place: Path | None) -> None:
    title = name.replace("-", " ").capitalize()
    create_markdown_artifact(
        f"# {title}\n\n{as_markdown(list(map(_block_without_keys, blocks)))}",
        key=key,
        description=as_markdown([without_keys(f"{title}: {place}") if place else title]),
    )


@contextmanager
def logs_forwarded() -> Iterator[None]:
    logger, to_prefect = logging.getLogger("rollmill"), APILogHandler()
    logger.setLevel(logger.level or logging.INFO)
    to_prefect.addFilter(_hide_keys)
    logger.addHandler(to_prefect)
    try:
        yield
    finally:
        logger.removeHandler(to_prefect)


def _hide_keys(record: logging.LogRecord) -> bool:
    """In the record itself, which goes on to a worker's console."""
    record.msg, record.args = without_keys(logging.Formatter().format(record)), ()
    record.exc_info = record.exc_text = record.stack_info = None
    return True


def _block_without_keys(content: Any) -> Any:
    """Before Markdown's escapes, which would disguise a key."""
    if isinstance(content, str):
        return without_keys(content)
    if isinstance(content, Table | Commands):
        return type(content)(*map(_block_without_keys, vars(content).values()))
    return list(map(_block_without_keys, content)) if isinstance(content, list | tuple) else content
