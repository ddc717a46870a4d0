"""What a flow shows in Prefect's UI: our log, and each result as a Markdown artifact."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prefect.artifacts import create_markdown_artifact
from prefect.logging.handlers import APILogHandler

from rollmill.flows.display import Block, as_markdown


def show(name: str, blocks: list[Block], key: str, place: Path | None) -> None:
    title = name.replace("-", " ").capitalize()
    create_markdown_artifact(
        f"# {title}\n\n{as_markdown(blocks)}",
        key=key,
        description=as_markdown([f"{title}: {place}" if place else title]),
    )


@contextmanager
def logs_forwarded() -> Iterator[None]:
    logger, to_prefect = logging.getLogger("rollmill"), APILogHandler()
    logger.setLevel(logger.level or logging.INFO)
    logger.addHandler(to_prefect)
    try:
        yield
    finally:
        logger.removeHandler(to_prefect)
