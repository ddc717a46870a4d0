"""The provider's routes for files and batches, on the `openai` SDK. No call here is retried."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import IO, Final, TypeVar

import aiohttp
import httpx2
import openai
from openai.types import Batch, FileObject

from rollmill.pipeline.engines.base import RequestError
from rollmill.pipeline.engines.batch.ledger import BatchRecord
from rollmill.pipeline.engines.http.config import ClientConfig
from rollmill.pipeline.engines.http.errors import (
    NotFoundError,
    OverloadError,
    TransientError,
    UnreachableError,
    classify,
    server_message,
)
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.engine import EngineSettings

_Reply = TypeVar("_Reply", Batch, FileObject)

ENDPOINT: Final = "/v1/chat/completions"
CALL_TIMEOUT_S = 120
_RUN_KEY, _NAME_KEY = "rollmill_run", "rollmill_batch"
_CLOCKS_DIFFER_S = 3600


class BatchClient:
    def __init__(self, address: str, settings: EngineSettings) -> None:
        self._config = ClientConfig(address, settings)
        self._client, self._transfer_timeout_s = self._config.client(), settings.timeout_s
        self.url, self.redact = self._config.url, self._config.redact

    async def check(self) -> None:
        """Raises NotFoundError or RequestError if the endpoint has no batches."""
        async with self._call():
            await self._client.batches.list(limit=1)

    async def upload(self, batch: BatchRecord, lines: IO[bytes]) -> FileObject:
        lines.seek(0)
        async with self._call(self._transfer_timeout_s):
            named = (_file_name(batch), lines, "application/jsonl")
            return _with_id(await self._client.files.create(file=named, purpose="batch"))

    async def create(self, batch: BatchRecord, run_id: str) -> Batch:
        """After a TransientError the batch may exist all the same."""
        async with self._call():
            made = await self._client.batches.create(
                input_file_id=batch.files[0],
                endpoint=ENDPOINT,
                completion_window="24h",
                metadata={_RUN_KEY: f"{run_id} {batch.role}", _NAME_KEY: batch.name},
            )
            return _with_id(made)

    async def find(self, batch: BatchRecord) -> Batch | None:
        """The list has the newest first, and no batch is older than its file."""
        async with self._call(self._transfer_timeout_s):
            async for listed in self._client.batches.list(limit=100):
                is_named = (listed.metadata or {}).get(_NAME_KEY) == batch.name
                if is_named or listed.input_file_id == batch.files[0]:
                    return listed
                if listed.created_at < batch.uploaded_at - _CLOCKS_DIFFER_S:
                    break
        return None

    async def batches_of(self, run_id: str, role: str, since: float) -> list[BatchRecord]:
        """With no requests counted yet."""
        found = []
        async with self._call(self._transfer_timeout_s):
            async for listed in self._client.batches.list(limit=100):
                if listed.created_at < since - _CLOCKS_DIFFER_S:
                    break
                if (names := listed.metadata or {}).get(_RUN_KEY) == f"{run_id} {role}":
                    batch = BatchRecord(names[_NAME_KEY], role, step="running", batch_id=listed.id)
                    found.append(replace(batch, files=[listed.input_file_id]))
        return found

    async def find_uploads(self, batch: BatchRecord) -> list[str]:
        """For an upload whose answer never came."""
        async with self._call(self._transfer_timeout_s):
            listed = self._client.files.list(purpose="batch")
            return [file.id async for file in listed if file.filename == _file_name(batch)]

    async def retrieve(self, batch: BatchRecord) -> Batch:
        try:
            async with self._call():
                return _with_id(await self._client.batches.retrieve(batch.batch_id))
        except NotFoundError as error:
            raise InputError(
                f"{self.url} does not know this run's batch {batch.batch_id}, so nothing is sent. "
                f"Use the address and the key's project that it was made with. It answered "
                f"{server_message(error)}"
            ) from None

    async def cancel(self, batch: BatchRecord) -> None:
        async with self._call():
            await self._client.batches.cancel(batch.batch_id)

    async def download(self, file_id: str, target: IO[bytes]) -> None:
        files = self._client.files.with_streaming_response
        async with self._call(self._transfer_timeout_s), files.content(file_id) as response:
            async for chunk in response.iter_bytes():
                target.write(chunk)
        target.write(b"\n")

    async def delete(self, file_id: str) -> None:
        with suppress(NotFoundError):
            async with self._call():
                await self._client.files.delete(file_id)

    async def close(self) -> None:
        await self._client.close()

    def error_of(self, status: int, body: object) -> Exception:
        """For one request's result, what its answer would have raised outside a batch."""
        return classify(status, {}, json.dumps(body).encode(), self._config)

    @asynccontextmanager
    async def _call(self, timeout_s: float | None = None) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(timeout_s or CALL_TIMEOUT_S):
                yield
        except openai.APIStatusError as error:
            reply = error.response
            fault = classify(reply.status_code, reply.headers, reply.content, self._config)
            if isinstance(fault, RequestError) and fault.status == "request_failed":
                fault = TransientError(str(fault))
            raise fault from None
        except TimeoutError:
            raise OverloadError(f"{self.url} did not answer in time") from None
        except (openai.APIConnectionError, httpx2.RequestError, aiohttp.ClientError) as error:
            cause = self.redact(str(error.__cause__ or error) or type(error).__name__)
            raise UnreachableError(f"cannot reach {self.url}: {cause}") from None
        except (openai.APIError, ValueError, AttributeError, TypeError) as error:
            cause = self.redact(f"{type(error).__name__}: {error}")
            raise TransientError(f"{self.url} sent an unreadable reply ({cause})") from None


def _file_name(batch: BatchRecord) -> str:
    return f"rollmill-{batch.name}.jsonl"


def _with_id(reply: _Reply) -> _Reply:
    """The SDK validates nothing, and gives a proxy's page as text."""
    if not isinstance(reply.id, str):
        raise ValueError("no id")
    return reply
