"""The `openai` engine, whose requests are lines of a batch, and whose replies are in the ledger."""

import asyncio
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, islice
from typing import Any

from rollmill.pipeline.engines.base import (
    EngineLoad,
    RequestError,
    Sample,
    SampleRequest,
    tokens_used,
    with_ids,
)
from rollmill.pipeline.engines.batch.client import ENDPOINT, BatchClient
from rollmill.pipeline.engines.batch.ledger import RequestRecord
from rollmill.pipeline.engines.batch.waves import BatchLine, QueuedRequest, Waves
from rollmill.pipeline.engines.http.client import PARSE_ERRORS
from rollmill.pipeline.engines.http.errors import (
    ForbiddenError,
    InternalError,
    NotFoundError,
    RefusedError,
    TransientError,
    error_message,
    server_message,
)
from rollmill.pipeline.engines.openai.engine import (
    HARMLESS_PROMPT,
    OpenAIEngine,
    addresses_of,
    complete,
)
from rollmill.pipeline.engines.openai.request import SAMPLING_FIELDS, Fallback
from rollmill.pipeline.engines.openai.response import read_samples
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.engine import EngineSettings

log = logging.getLogger(__name__)

TEST_PAUSES_S = (0.5, 2)


class BatchEngine(OpenAIEngine):
    """`sample` stays a plain request. It serves the test of the settings, and `batch: false`."""

    def __init__(self, settings: EngineSettings, role: str, waves: Waves, *, sends: bool) -> None:
        """Without `sends`, it only collects what an earlier start sent."""
        super().__init__(settings)
        self.role, self.sends, self._waves = role, sends, waves
        self._client = BatchClient(addresses_of(settings)[0], settings)
        self._fallback: Fallback | None = None
        self._has_batch_api = False
        waves.add_sender(self, self._client)

    async def use_policy(self, policy: Policy) -> None:
        await super().use_policy(policy)
        if self.sends and not self._has_batch_api:
            try:
                with suppress(TransientError):
                    await self._client.check()
            except (NotFoundError, RequestError) as error:
                raise InputError(
                    f"The {self.role}'s endpoint {self._client.url} has no batch API: it answered "
                    f"{server_message(error)}. Leave out --batch, or set {self.role}.batch=false."
                ) from None
            self._has_batch_api = True

    def load(self) -> EngineLoad | None:
        return None if self.sends else super().load()

    async def close(self) -> None:
        await super().close()
        await self._client.close()

    async def sample_in_batch(self, request: SampleRequest) -> list[Sample] | None:
        waves, request = self._waves, self._sendable(request)
        # The run's settings cannot change, so these decide a reply, together with its seed.
        key = stable_hash(self.role, request.group_id, request.name, request.messages)
        queued, tries = QueuedRequest(self.role, key, request, Fallback()), 0
        useless: tuple[tuple[str, int], ...] = ()
        has_waited = False
        while True:
            records = [
                own for own in waves.ledger.requests(key) if (own.batch, own.seed) not in useless
            ]
            # A later start may ask for a group in other parts than it was sent in.
            record = next((own for own in reversed(records) if request.seed in own.seeds), None)
            if record and waves.is_running(record.batch):
                await waves.wait_for_batch(record.batch, request.group_id)
            elif record:
                if not has_waited:
                    await waves.waiters.wait_for_turn(request.group_id)
                try:
                    samples = self._samples(record, request)
                    if wanted := samples[request.seed - record.seed :][: request.count]:
                        waves.was_read(record)
                        return wanted
                    queued.fallback.max_choices = len(samples)
                except (TransientError, RefusedError) as error:
                    self._raise_if_final(error, queued, tries := tries + 1)
                useless += ((record.batch, record.seed),)
            elif self.sends or waves.cancels:
                bought = (own for own in records if own.is_paid or waves.is_running(own.batch))
                queued.bought, queued.tokens = [own.seeds for own in bought], 0
                await waves.send(queued)
            else:
                return None
            has_waited = True

    async def test_settings(self, request: SampleRequest) -> None:
        """One plain request shows at once what a batch would take hours to: a refused field."""
        if self._fallback is not None:
            return
        waves, name = self._waves, f"{self.role} with {request.sampling.max_tokens} tokens"
        if (known := waves.ledger.note(name)) is None:
            known = await self._accepted(replace(request, messages=HARMLESS_PROMPT, discarded=[]))
            waves.ledger.set_note(name, known)
        self._fallback = Fallback(**known | {"omitted": set(known["omitted"])})

    def lines(self, queued: QueuedRequest) -> Iterator[BatchLine]:
        """Several, where the endpoint gives fewer replies at a time than are wanted."""
        request, fallback = queued.request, self._with_known(queued.fallback)
        seeds = range(request.seed, request.seed + request.count)
        for seed, count in _parts(seeds, queued.bought, fallback.max_choices or request.count):
            body = self._builder.body(replace(request, count=count, seed=seed), fallback)
            line = {"custom_id": f"{queued.key}-{seed}", "method": "POST", "url": ENDPOINT}
            text = json.dumps(line | {"body": body}, ensure_ascii=False, separators=(",", ":"))
            unsent = " ".join(name for name in SAMPLING_FIELDS if name not in body)
            content = text.encode(errors="backslashreplace") + b"\n"
            yield BatchLine(content, seed, count, count * request.sampling.max_tokens, unsent)

    def _with_known(self, own: Fallback) -> Fallback:
        known = self._fallback or Fallback()
        return Fallback(
            own.omitted | known.omitted,
            min(filter(None, (own.max_choices, known.max_choices)), default=None),
            refused_formats=max(own.refused_formats, known.refused_formats),
        )

    async def _accepted(self, test: SampleRequest) -> dict[str, Any]:
        """The fallback that the endpoint takes, as JSON."""
        fallback = Fallback()
        try:
            test.discarded.append(samples := await self._test(test, fallback))
            fallback.max_choices = len(samples) if len(samples) < test.count else None
        except (RequestError, TransientError, NotFoundError, ForbiddenError) as error:
            body = self._builder.body(test, Fallback())
            if isinstance(error, RequestError) and (
                error.status == "prompt_too_long" or self._builder.names_a_setting(error, body)
            ):
                raise self._builder.explain(error, body) from None
            # Some deployments take only batches.
            log.warning("The settings could not be tested outside a batch: %s", error)
            fallback = Fallback()
        finally:
            for billed in test.discarded:
                tokens, price = tokens_used(test, billed), self.settings.price
                self._waves.budget.charge(sum(tokens), price.of(*tokens) if price else 0.0)
        return vars(fallback) | {"omitted": sorted(fallback.omitted)}

    async def _test(self, test: SampleRequest, fallback: Fallback) -> list[Sample]:
        pauses_s = list(TEST_PAUSES_S)
        while True:
            body = self._builder.body(test, fallback)
            try:
                samples = await complete(self._pool.servers[0], body, test)
            except (RefusedError, TransientError) as error:
                may_be_field = isinstance(error, RefusedError | InternalError)
                if may_be_field and self._builder.try_fallback(fallback, body, error):
                    continue
                if isinstance(error, RefusedError) or not pauses_s:
                    raise
                await asyncio.sleep(pauses_s.pop(0))
            else:
                self._require_top_tokens(test, samples)
                self._builder.learn(fallback, body, len(samples), len(samples))
                return samples

    def _samples(self, record: RequestRecord, request: SampleRequest) -> list[Sample]:
        sampling, client = request.sampling, self._client
        try:
            result = json.loads(
                (self._waves.ledger.result(record) or b"{}").decode(errors="replace")
            )
            if not (response := result.get("response")):
                cause = error_message(result.get("error")) or "it has no result"
                raise TransientError(f"its batch ended without it: {client.redact(cause)}")
            body = response["body"]
            if response["status_code"] != 200 or (body.get("error") and not body.get("choices")):
                raise client.error_of(response["status_code"], body)
            samples = read_samples(
                body,
                sampling.prefill,
                client.redact,
                sampling.max_tokens,
                has_tools=bool(request.tools),
            )
        except PARSE_ERRORS as error:
            raise TransientError(f"its result is unreadable ({type(error).__name__})") from None
        except ForbiddenError as error:
            raise RequestError("request_refused", error.refusal) from None
        if all(sample.status == "request_failed" for sample in samples):
            raise TransientError(str(samples[0].error))
        prompt, price = tokens_used(request, samples)[0], self.settings.price_in_batch
        for sample in samples:
            sample.unsent = record.unsent.split()
            sample.tool_calls = with_ids(sample.tool_calls, request.messages) or ()
            if price:
                sample.cost_usd = price.of(prompt / len(samples), sample.reply_tokens())
            sample.stamp(self.policy)
        return samples

    def _raise_if_final(self, error: Exception, queued: QueuedRequest, tries: int) -> None:
        has_tries = tries < self.settings.batch_api.tries
        if isinstance(error, RefusedError):
            body = self._builder.body(queued.request, self._with_known(queued.fallback))
            if not (has_tries and self._builder.try_fallback(queued.fallback, body, error)):
                raise error
        elif not has_tries:
            raise RequestError("request_failed", f"after {tries} batches, {error}")


def _parts(seeds: range, bought: Sequence[range], most: int) -> Iterator[tuple[int, int]]:
    """The first seed and the count of each stretch that is not bought yet."""
    for is_bought, stretch in groupby(seeds, lambda seed: any(seed in own for own in bought)):
        while not is_bought and (part := list(islice(stretch, most))):
            yield part[0], len(part)
