"""Takes one model's batches through their steps: upload, create, poll, collect, delete the files.

A kill may come between any two. The ledger says where each batch was, and `poll` goes on there.
"""

import asyncio
import itertools
import json
import logging
import math
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, Protocol

from openai.types import Batch

from rollmill.pipeline.engines.base import RequestError
from rollmill.pipeline.engines.batch.client import BatchClient
from rollmill.pipeline.engines.batch.ledger import BatchRecord, Ledger, RequestRecord
from rollmill.pipeline.engines.http.client import PARSE_ERRORS
from rollmill.pipeline.engines.http.errors import NotFoundError, TransientError
from rollmill.pipeline.engines.openai.request import SAMPLING_FIELDS
from rollmill.pipeline.engines.openai.response import read_samples
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.recipe.engine import EngineSettings

log = logging.getLogger(__name__)

BYTES_PER_TOKEN = 3
"""Of a request's line. Few texts have fewer."""
FIRST_POLL_S = 2.0
APPEARS_WITHIN_S = 120.0
"""How long a batch is looked for whose creation got no answer, before it counts as not made."""
_LONGEST_POLL_S = 60
_ENDED = ("completed", "expired", "cancelled", "failed")
_QUEUE_IS_FULL = re.compile(r"token_limit_exceeded|enqueued token", re.IGNORECASE)
_STATED_LIMIT = re.compile(r"Limit:? (\d[\d,]{0,20})")
_RESULTS_AT_ONCE = 1000
_DOWNLOADS = 3


class BatchBudget(Protocol):
    """The run's budget tracker."""

    def charge(self, tokens: int, dollars: float) -> None: ...
    def charge_batch(self, name: str, tokens: int, dollars: float) -> None: ...
    def reserve(self, tokens: float, dollars: float) -> None: ...
    def room_for_wave(
        self, tokens: float, dollars: float, *, whole: bool = False
    ) -> tuple[float, float]: ...
    def check(self) -> None: ...
    def check_time(self) -> None: ...


class Submissions:
    def __init__(
        self,
        role: str,
        settings: EngineSettings,
        client: BatchClient,
        ledger: Ledger,
        budget: BatchBudget,
        run_id: str,
    ) -> None:
        self._role, self._settings, self._client = role, settings, client
        self._ledger, self._budget, self._run_id = ledger, budget, run_id
        self.seen: dict[str, Batch] = {}
        """By name, what the provider last said of each."""
        self._first_polled: dict[str, float] = {}
        self._next_poll: dict[str, float] = {}
        self._downloads: dict[str, int] = {}
        self._failed_sends = 0
        self._most_queued = self._queue_limit = settings.batch_api.queued_tokens or math.inf
        self._full_since: float | None = None
        self._paused_until = 0.0

    @property
    def batches(self) -> list[BatchRecord]:
        return [batch for batch in self._ledger.batches.values() if batch.role == self._role]

    def room(self, wanted: float) -> float:
        """The prompt tokens that the next batch may have. 0: it must wait."""
        running = [batch for batch in self.batches if batch.is_open]
        # Until a batch has passed validation, it is not known if the queue had room for it.
        states = (getattr(self.seen.get(batch.name), "status", None) for batch in running)
        if {None, "validating"} & set(states) or time.monotonic() < self._paused_until:
            return 0
        room = self._queue_limit - sum(batch.prompt_tokens for batch in running)
        return room if room >= min(wanted, self._queue_limit / 2) else 0

    async def send(self, batch: BatchRecord, lines: IO[bytes]) -> None:
        """The ledger has the batch. Creating one is not idempotent, so it is never tried twice."""
        with self._unless_it_fails(batch):
            uploaded = await self._client.upload(batch, lines)
            batch.step, batch.files = "creating", [uploaded.id]
            batch.uploaded_at = uploaded.created_at or 0
        if batch.step == "creating":
            self._ledger.update(batch)
            made = None
            with self._unless_it_fails(batch):
                made = await self._client.create(batch, self._run_id)
            if made is not None:
                self._adopt(batch, made)

    async def recover(self, since: float) -> None:
        """Records the run's batches that still have their file, and so were never collected."""
        for batch in await self._client.batches_of(self._run_id, self._role, since):
            if batch.name in self._ledger.batches:
                continue
            with tempfile.TemporaryFile() as lines, suppress(NotFoundError):
                await self._client.download(batch.files[0], lines)
                lines.seek(0)
                records = [_recovered(batch, *own) for own in _objects_in(lines)]
                if price := self._settings.price_in_batch:
                    replies = batch.tokens - batch.prompt_tokens
                    batch.dollars = price.of(batch.prompt_tokens, replies)
                self._ledger.add(batch, records)
                log.info("Found the %s's batch %s at the provider.", self._role, batch.batch_id)

    async def poll(self, *, cancels: bool = False) -> None:
        """Takes each batch that is due as far as it goes."""
        for batch in self.batches:
            now = time.monotonic()
            if now < self._next_poll.get(batch.name, 0):
                continue
            age_s = now - self._first_polled.setdefault(batch.name, now)
            if batch.step == "uploading":
                with suppress(RequestError, NotFoundError):  # it lists no files
                    batch.files = await self._client.find_uploads(batch)
                self._ledger.abandon(batch)
            if batch.step == "creating":
                await self._look_for(batch, is_last_look=age_s >= APPEARS_WITHIN_S)
            if batch.step == "running":
                await self._follow(batch, cancels=cancels)
            if batch.step == "collected":
                self._budget.charge_batch(batch.name, batch.tokens, batch.dollars)
                batch.step = "done"
                self._ledger.update(batch)
            if batch.step == "done":
                await self.delete_files(batch)
            self._next_poll[batch.name] = now + min(max(FIRST_POLL_S, age_s / 10), _LONGEST_POLL_S)

    async def delete_files(self, batch: BatchRecord) -> None:
        """They hold the user's data. After a passing fault, the next poll tries again."""
        for file_id in batch.files:
            try:
                await self._client.delete(file_id)
            except TransientError:
                return
            except (RequestError, RollmillError) as error:
                log.warning("Delete the provider's file %s yourself: %s", file_id, error)
        self._ledger.remove(batch)
        self.seen.pop(batch.name, None)

    @contextmanager
    def _unless_it_fails(self, batch: BatchRecord) -> Iterator[None]:
        """After a passing fault, `poll` finds out if the call took effect."""
        try:
            yield
        except (TransientError, RequestError, RollmillError) as error:
            if _QUEUE_IS_FULL.search(str(error)):
                self._ledger.abandon(batch)
                self._narrow_queue(batch, str(error))
            elif isinstance(error, TransientError):
                log.warning("Sending a batch may have failed, so it is looked for first: %s", error)
                self._count_failure(str(error), error.retry_after_s)
            else:
                self._ledger.abandon(batch)
                if isinstance(error, RequestError):
                    raise InputError(f"The {self._role}'s batch is refused. {error}") from None
                raise

    def _adopt(self, batch: BatchRecord, made: Batch) -> None:
        batch.step, batch.batch_id = "running", made.id
        self._ledger.update(batch)
        size = f"{batch.requests:,} request" + "s" * (batch.requests > 1)
        log.info("Sent the %s's batch %s: %s.", self._role, made.id, size)

    async def _look_for(self, batch: BatchRecord, *, is_last_look: bool) -> None:
        found = await self._client.find(batch)
        if found is None and is_last_look:
            # Without its file, a call that is still on its way makes no batch that could run.
            with suppress(RequestError, RollmillError):
                await self._client.delete(batch.files[0])
            if (found := await self._client.find(batch)) is None:
                self._ledger.abandon(batch)
        if found is not None:
            self._adopt(batch, found)

    async def _follow(self, batch: BatchRecord, *, cancels: bool) -> None:
        was_valid = batch.name in self.seen and self.seen[batch.name].status != "validating"
        self.seen[batch.name] = state = await self._client.retrieve(batch)
        if cancels and state.status in ("validating", "in_progress"):
            with suppress(RequestError):  # it has ended meanwhile
                await self._client.cancel(batch)
        if state.status not in ("validating", "failed") and not was_valid:
            self._failed_sends = 0
        if state.status not in _ENDED:
            return
        results = [own for own in (state.output_file_id, state.error_file_id) if own]
        if state.status == "failed" and not results:
            self._ledger.abandon(batch)
            if not cancels:
                self._explain_failure(batch, state)
            return
        await self._collect(batch, state, results)
        self._full_since = None
        self._queue_limit = min(1.5 * self._queue_limit, self._most_queued)

    async def _collect(self, batch: BatchRecord, state: Batch, files: list[str]) -> None:
        prompt = replies = answered = 0
        with tempfile.TemporaryFile(dir=self._ledger.folder) as lines:
            for file_id in files:
                with suppress(NotFoundError):  # the count below tells
                    await self._client.download(file_id, lines)
            lines.seek(0)
            results = _objects_in(lines)
            while some := list(itertools.islice(results, _RESULTS_AT_ONCE)):
                recorded = []
                for result, line in some:
                    if billed := _billed(result, batch.prompt_tokens // batch.requests):
                        prompt, replies = prompt + billed[0], replies + billed[1]
                        answered += 1
                    recorded.append((result["custom_id"], billed is not None, line))
                self._ledger.add_results(batch, recorded)
                await asyncio.sleep(0)
        if answered < (finished := getattr(state.request_counts, "completed", 0) or 0):
            lack = f"batch {state.id} has {finished:,} results, and its files hold {answered:,}"
            self._downloads[batch.name] = self._downloads.get(batch.name, 0) + 1
            if self._downloads[batch.name] < _DOWNLOADS:
                return
            log.warning("The provider's %s. The others are sent again.", lack)
        price = self._settings.price_in_batch
        batch.tokens, batch.dollars = prompt + replies, price.of(prompt, replies) if price else 0.0
        batch.step, batch.files = "collected", [batch.files[0], *files]
        self._ledger.update(batch)
        counts = f"{answered:,} of {batch.requests:,}"
        log.info("Batch %s is %s, with %s requests answered.", state.id, state.status, counts)

    def _explain_failure(self, batch: BatchRecord, state: Batch) -> None:
        errors = (state.errors and state.errors.data) or []
        said = self._client.redact("; ".join(f"{own.code}: {own.message}" for own in errors[:3]))
        if _QUEUE_IS_FULL.search(said):
            self._narrow_queue(batch, said)
        elif not errors or re.search(r"server_error|internal", said):
            self._count_failure(f"batch {state.id} failed ({said or 'no cause is given'})")
        else:
            raise InputError(
                f"The {self._role}'s batch {state.id} failed, and is not billed. {said}"
            )

    def _count_failure(self, cause: str, pause_s: float | None = None) -> None:
        self._failed_sends += 1
        if self._failed_sends > self._settings.retries:
            raise RollmillError(
                f"Stopped, since {self._failed_sends} batches in a row went wrong: {cause}"
            )
        pause_s = max(pause_s or 0, min(FIRST_POLL_S * 2**self._failed_sends, _LONGEST_POLL_S))
        self._paused_until = time.monotonic() + pause_s

    def _narrow_queue(self, batch: BatchRecord, said: str) -> None:
        """Our count of tokens is an estimate, and the account's other jobs share the queue."""
        queued = sum(own.prompt_tokens for own in self.batches if own.is_open)
        if stated := _STATED_LIMIT.search(said):
            self._most_queued = min(self._most_queued, max(1, int(stated[1].replace(",", ""))))
        if queued + batch.prompt_tokens > self._most_queued and batch.requests > 1:
            self._queue_limit = self._most_queued
        else:
            self._queue_limit = max(1, queued or batch.prompt_tokens // 2)
        if queued or batch.requests > 1:
            shown = f"{self._queue_limit:,.0f}"
            log.info("The provider's queue is full. At most %s tokens now go at a time.", shown)
            return
        now, most_s = time.monotonic(), self._settings.max_outage_s
        if self._full_since is None:
            self._full_since = now
            log.warning("The provider's queue has no room for one request. Waiting: %s", said)
        if now - self._full_since >= most_s:
            raise RollmillError(
                f"Stopped, since the provider's queue had no room for one request in {most_s:g} s "
                f"(max_outage_s). The same --out goes on. {said}"
            )
        self._paused_until = now + min(max(FIRST_POLL_S, now - self._full_since), 600)
        self._queue_limit = self._most_queued  # when the other jobs end, all of it is free


def _recovered(batch: BatchRecord, request: dict[str, Any], line: bytes) -> RequestRecord:
    """Counts it in the batch too."""
    body, (key, seed) = request["body"], request["custom_id"].split("-")
    samples, prompt = body.get("n", 1), len(line) // BYTES_PER_TOKEN
    batch.requests += 1
    batch.prompt_tokens += prompt
    batch.tokens += prompt + samples * body.get("max_completion_tokens", body.get("max_tokens", 0))
    unsent = " ".join(name for name in SAMPLING_FIELDS if name not in body)
    return RequestRecord(key, int(seed), samples, batch.role, batch.name, unsent, "", None, None)


def _objects_in(lines: IO[bytes]) -> Iterator[tuple[dict[str, Any], bytes]]:
    for line in lines:
        with suppress(*PARSE_ERRORS):
            result = json.loads(line.decode(errors="replace"))
            if isinstance(result["custom_id"], str):
                yield result, line


def _billed(result: dict[str, Any], usual_prompt: int) -> tuple[int, int] | None:
    """The prompt's tokens and the replies', if the request was answered."""
    try:
        if result["response"]["status_code"] != 200:
            return None
        samples = read_samples(result["response"]["body"], "", str)
    except PARSE_ERRORS:
        return None
    prompt = samples[0].prompt_tokens
    return usual_prompt if prompt is None else prompt, sum(own.reply_tokens() for own in samples)
