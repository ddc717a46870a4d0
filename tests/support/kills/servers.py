"""Scripted servers that number every answer, and note when it was sent and what it cost."""

import asyncio
import itertools
import json
import random
import re
import time
from dataclasses import dataclass

from support.scripted_server import ScriptedServer

SLOW_S = 3
"""Longer than `MAX_LOST_S`, so that what waits for a slow request must be in the journal."""


@dataclass(frozen=True)
class Response:
    attempt: int
    sent_at: float
    serials: list[int]
    tokens: int
    adapter: str | None


def serial_of(text):
    return int(re.search(r"№(\d+)", text)[1])


class ResponseLog:
    def __init__(self):
        self.serials = itertools.count()
        self.reset()

    def reset(self):
        """For a new run folder."""
        self.responses, self.requests, self.attempt = [], 0, 0
        self.stopped_at = {}
        """For each attempt that did not end by itself, when it was killed or its disk filled."""


class LoggingServer(ScriptedServer):
    def __init__(self, log, say, seed, *, slow_share, model="scripted", tokenizer=None):
        """`say(prompt, serial, rng)` gives what follows the answer's serial number."""
        super().__init__(model, tokenizer)
        self._log, self._say, self._slow_share = log, say, slow_share
        self._delays, self._made = random.Random(seed), []
        self.reply = self._numbered

    def _numbered(self, prompt, rng):
        self._made.append(serial := next(self._log.serials))
        return f"<think>№{serial}</think>{self._say(prompt, serial, rng)}"

    async def _sample(self, request):
        body, log = await request.json(), self._log
        # The probes of an engine that starts, and of a policy that was loaded.
        if body.get("top_k") == 1 or "return_tokens_as_token_ids" in body:
            return await super()._sample(request)
        attempt = log.attempt
        log.requests += 1
        is_slow = self._delays.random() < self._slow_share
        await asyncio.sleep(SLOW_S if is_slow else self._delays.uniform(0.02, 0.2))
        self._made = made = []
        response = await super()._sample(request)
        reply = json.loads(response.text)
        if self.tokenizer:
            tokens = len(body["prompt"]) + sum(len(c["token_ids"]) for c in reply["choices"])
        else:
            tokens = sum(reply["usage"].values())
        adapter = self.adapters.get(body["model"])
        log.responses.append(Response(attempt, time.monotonic(), made, tokens, adapter))
        return response
