"""What a flow shows in Prefect's UI: stages as tasks, results as artifacts, and our log."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from prefect import task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.logging.handlers import APILogHandler

from rollmill.flows import summaries
from rollmill.flows.display import Block, CodeBlock, TextTable, as_markdown
from rollmill.flows.evaluation_summaries import evaluated_blocks
from rollmill.flows.orchestration.keys import failures_without_keys, without_keys
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.rounds import RoundHooks, RoundResult

_T = TypeVar("_T")


class PrefectRoundHooks(RoundHooks):
    """Shows each stage as a task, and each round as an artifact."""

    def __init__(self, context: RunContext) -> None:
        self._context = context

    def run_stage(self, name: str, stage: Callable[[int], _T], number: int) -> _T:
        return run_task(name, lambda: stage(number))

    def on_round_end(self, result: RoundResult) -> None:
        if result.generated:
            blocks = summaries.generated_blocks(self._context, result.generated)
        else:
            blocks = [f"Stored {result.demonstrated:,} worked answers that the environment wrote."]
        if result.trained:
            blocks += summaries.trained_blocks(result.trained)
        elif self._context.recipe.train.enabled:
            blocks.append("Nothing to learn from.")
        if result.evaluated:
            blocks += evaluated_blocks(result.evaluated)
        show_for_run(self._context, f"round-{result.number}", blocks)


def run_task(name: str, work: Callable[[], _T]) -> _T:
    # Only the flow is retried, which opens the folder and the engines anew.
    @task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False, retries=0)
    def stage() -> _T:
        with failures_without_keys():
            return work()

    return stage()


def show_for_run(context: RunContext, name: str, blocks: list[Block]) -> None:
    show(name, blocks, f"rollmill-{context.run_id}-{name}", context.folder.path)


def show(name: str, blocks: list[Block], key: str, path: Path | None) -> None:
    title = name.replace("-", " ").capitalize()
    create_markdown_artifact(
        f"# {title}\n\n{as_markdown(list(map(_block_without_keys, blocks)))}",
        key=key,
        description=as_markdown([without_keys(f"{title}: {path}") if path else title]),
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
    if isinstance(content, TextTable | CodeBlock):
        return type(content)(*map(_block_without_keys, vars(content).values()))
    return list(map(_block_without_keys, content)) if isinstance(content, list | tuple) else content
