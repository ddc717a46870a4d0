"""The `vllm` engine: token ids in, exact token ids and log-probabilities out."""

import asyncio
import contextlib
import logging
import math
import uuid
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.models.chat_format import EncodedPrompt
from rollmill.pipeline.processes.local_server import LocalServer
from rollmill.pipeline.recipe.engine import EngineSettings, SamplingSettings
from rollmill.pipeline.sampling.engine import Request, RequestError, Sample
from rollmill.pipeline.sampling.http_faults import NotFoundError, PassingError
from rollmill.pipeline.sampling.servers import Server, ServerPool, unreachable
from rollmill.pipeline.sampling.token_engine import TokenEngine
from rollmill.pipeline.sampling.vllm_launch import start_server, vllm_python
from rollmill.pipeline.store.policies import Policy

log = logging.getLogger(__name__)

_KEY_VARIABLE = "VLLM_API_KEY"
# Under top-k 1 the chosen token has probability 1 after processing, and less before it.
_PROBE = SamplingSettings(temperature=1.0, top_k=1, max_tokens=4)
# Nonsense, since a model can be quite sure of how a chat reply begins.
_PROBE_PROMPT = EncodedPrompt([71, 200, 33, 154, 90, 121], "")


class VllmEngine(TokenEngine):
    def __init__(self, settings: EngineSettings) -> None:
        if not settings.base_url:
            vllm_python(settings)  # refuses before anything is downloaded
        super().__init__(settings)
        self._started: list[LocalServer] = []
        self._pool = ServerPool(settings.base_url, settings, _KEY_VARIABLE)
        self._base_names: dict[Server, str] = {}
        self._adapter_name: str | None = None
        self._reloading = asyncio.Lock()

    def launch(
        self, logs: Path, *, adapter_rank: int | None, gpu_shares: Mapping[str, float]
    ) -> None:
        if self.settings.base_url:
            return
        gpu_sets: list[str | None] = [*self.settings.server.gpus] or [None]
        for gpus in gpu_sets:
            path = _unused_log(logs)
            log.info("Starting vLLM, which takes a few minutes. Its log is %s", path)
            server = start_server(
                self.settings,
                self.base,
                gpus=gpus,
                log=path,
                adapter_rank=adapter_rank,
                gpu_share=gpu_shares.get((gpus or "0").split(",")[0].strip()),
            )
            self._started.append(server)
        for server in self._started:
            server.wait_until_ready("/health", self.settings.server.start_timeout_s)
        urls = [server.url for server in self._started]
        self._pool = ServerPool(urls, self.settings, _KEY_VARIABLE)

    async def use_policy(self, policy: Policy) -> None:
        try:
            if self.logprobs_mode is None:
                await self._inspect_servers()
            await self._unload_adapter()
            self.policy = policy
            if policy.adapter is not None:
                # vLLM's prefix cache is keyed by the name, and other runs may share the server.
                self._adapter_name = f"rollmill-{policy.policy_id}-{uuid.uuid4().hex[:8]}"
                for server in self._pool.servers:
                    await self._pool.send(self._load_adapter, only=server)
        except RequestError as error:
            self._raise_if_dead()
            raise RollmillError(f"vLLM could not be made ready to sample: {error}") from error

    def most_per_request(self, sampling: SamplingSettings) -> int:
        return 1 if sampling.temperature == 0 else sampling.group_size

    async def sample(self, request: Request) -> list[Sample]:
        prompt = self.format.prompt(request.messages, request.sampling.prefill)
        return await self._pool.send(partial(self._complete, request, prompt))

    async def close(self) -> None:
        try:
            if not self._started:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._unload_adapter(), 3)
            await self._pool.close()
        finally:
            await asyncio.gather(*(asyncio.to_thread(server.stop) for server in self._started))

    async def _complete(
        self, request: Request, prompt: EncodedPrompt, server: Server
    ) -> list[Sample]:
        sampling = request.sampling
        body = {
            "model": self._adapter_name or self._base_names[server],
            "prompt": prompt.token_ids,
            "n": request.count,
            "seed": request.seed,
            "max_tokens": self.reply_limit(prompt, sampling.max_tokens),
            "logprobs": 0,
            "return_token_ids": True,
            "stop_token_ids": sorted(self.format.stop_ids),
            # All are given, or the model's generation config would fill them in unseen.
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            **self.settings.extra_body,
        }
        try:
            samples = await server.ask("/completions", body, partial(self._samples, prompt))
        except PassingError:
            self._raise_if_dead()
            raise
        except NotFoundError as error:
            if self._adapter_name is None:
                raise
            async with self._reloading:  # the server restarted, and lost the adapter
                if self._adapter_name not in await _served_models(server):
                    await self._load_adapter(server)
            raise PassingError(str(error)) from error
        return samples[: request.count]

    def _samples(self, prompt: EncodedPrompt, reply: dict[str, Any]) -> list[Sample]:
        samples = []
        for choice in sorted(reply["choices"], key=lambda choice: choice["index"]):
            if choice["finish_reason"] not in ("stop", "length"):
                raise ValueError(f"the server gave up on a reply: {choice['finish_reason']}")
            if choice.get("token_ids") is None:
                raise InputError(
                    "The server returns no token ids, so it is not vLLM or is too old. "
                    "--engine openai works with any compatible server."
                )
            token_ids = choice["token_ids"]
            logprobs = [float(value) for value in choice["logprobs"]["token_logprobs"]]
            if len(token_ids) != len(logprobs):
                raise ValueError("tokens and log-probabilities differ in number")
            samples.append(self.sample_of(prompt, token_ids, logprobs, choice["finish_reason"]))
        if not samples:
            raise ValueError("no choices")
        return samples

    async def _inspect_servers(self) -> None:
        lengths, modes = [], set()
        probe = partial(self._complete, Request([], _PROBE, 1, 0), _PROBE_PROMPT)
        for server in self._pool.servers:
            try:
                card = self._card_of_model(server, await _served_models(server))
            except PassingError as fault:
                self._raise_if_dead()
                raise unreachable(fault) from None
            self._base_names[server] = card["id"]
            lengths.append(card.get("max_model_len"))
            [sample] = await self._pool.send(probe, only=server)
            modes.add("processed" if _all_certain(sample.logprobs or []) else "raw")
        if len(modes) > 1:
            raise InputError("The servers differ in --logprobs-mode: start them all alike.")
        self.logprobs_mode = modes.pop()
        self.context_length = min(filter(None, lengths), default=None)

    def _card_of_model(self, server: Server, cards: dict[str, Any]) -> Any:
        for card in cards.values():
            if not card.get("parent") and self.base.name in (card["id"], card.get("root")):
                return card
        raise InputError(
            f"{server.url} does not serve {self.base.name}; it has: {', '.join(cards)}. "
            "Give --model the name or folder that the server was started with."
        )

    async def _load_adapter(self, server: Server) -> None:
        body = {"lora_name": self._adapter_name, "lora_path": str(self.policy.adapter)}
        try:
            await server.call("/load_lora_adapter", body)
        except (NotFoundError, RequestError) as error:
            if self._adapter_name in await _served_models(server):
                return  # an earlier try worked, and only its answer was lost
            raise InputError(
                f"vLLM did not load the policy {self.policy.adapter}. It needs --enable-lora, "
                "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, a high enough --max-lora-rank, and that "
                f"folder at the same path. ({str(error).rpartition(' answered ')[2]})"
            ) from error

    async def _unload_adapter(self) -> None:
        if (name := self._adapter_name) is None:
            return
        self._adapter_name = None
        for server in self._pool.servers:
            # One that stays loaded costs the server a little memory, and this run nothing.
            with contextlib.suppress(PassingError, RequestError, RollmillError):
                await server.call("/unload_lora_adapter", {"lora_name": name})

    def _raise_if_dead(self) -> None:
        for server in self._started:
            server.raise_if_dead()


async def _served_models(server: Server) -> dict[str, Any]:
    return await server.ask("/models", None, lambda reply: {c["id"]: c for c in reply["data"]})


def _all_certain(logprobs: list[float]) -> bool:
    # Tokens that tie for first place share the mass evenly.
    return all(abs(math.exp(-value) - round(math.exp(-value))) < 1e-5 for value in logprobs)


def _unused_log(logs: Path) -> Path:
    return logs / f"vllm-{len(list(logs.glob('vllm-*.log')))}.log"
