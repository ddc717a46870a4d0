"""A policy's LoRA adapter on vLLM servers, from its loading until its last request has ended."""

import asyncio
import contextlib
import json
import re
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path

from rollmill.pipeline.durable import read_json
from rollmill.pipeline.engines.base import LaunchPlan, RequestError
from rollmill.pipeline.engines.http.client import Server
from rollmill.pipeline.engines.http.errors import NotFoundError, TransientError, server_message
from rollmill.pipeline.engines.http.pool import ServerPool
from rollmill.pipeline.engines.token_engine import RequestGate
from rollmill.pipeline.engines.vllm.policy_check import PolicyCheck
from rollmill.pipeline.engines.vllm.protocol import served_models
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.models.identity import PinnedModel, files_of
from rollmill.pipeline.models.policy import ADAPTER_FILES, Policy

_PEFT_PREFIX = "base_model.model."
_TEXT_MODEL_PREFIX = re.compile(rf"^{re.escape(_PEFT_PREFIX)}model\.(?=layers\.|embed_tokens\.)")
_LENGTH_BYTES = 8  # a safetensors file is the length of its header, that in JSON, and the data


class Adapter:
    def __init__(
        self,
        policy: Policy,
        base: PinnedModel,
        pool: ServerPool,
        checks: Mapping[Server, PolicyCheck],
        plan: LaunchPlan,
    ) -> None:
        # vLLM's prefix cache is keyed by the name, and other runs may share the server.
        self.name = f"rollmill-{policy.policy_id}-{plan.adapter_tag or uuid.uuid4().hex[:8]}"
        self.requests = RequestGate()
        self._policy, self._pool, self._checks = policy, pool, checks
        self._copy = plan.logs / self.name
        self._folder = policy.adapter and named_for_vllm(policy.adapter, base, self._copy)
        self._reloading = asyncio.Lock()

    async def load(self, all_requests: RequestGate) -> None:
        async def verify(server: Server) -> None:
            await self._checks[server].verify_while_idle(self._policy, self.name)

        await self._pool.broadcast(lambda server: self._pool.send(self._load_on, only=server))
        if any(check.needs_idle_server for check in self._checks.values()):
            async with all_requests.drained():
                await self._pool.broadcast(lambda server: self._pool.send(verify, only=server))

    async def load_if_lost(self, server: Server) -> None:
        async with self._reloading:
            if self.name not in await served_models(server):
                await self._load_on(server)

    async def unload(self) -> None:
        async with self.requests.drained():
            for server in self._pool.servers:
                # One that stays loaded costs the server a little memory, and this run nothing.
                with contextlib.suppress(TransientError, RequestError, RollmillError):
                    await server.fetch("/unload_lora_adapter", {"lora_name": self.name})
            shutil.rmtree(self._copy, ignore_errors=True)

    async def _load_on(self, server: Server) -> None:
        await self._checks[server].measure_base()
        await self._send_to(server)
        await self._checks[server].verify_adapter(self._policy, self.name)

    async def _send_to(self, server: Server) -> None:
        body = {"lora_name": self.name, "lora_path": str(self._folder)}
        try:
            await server.fetch("/load_lora_adapter", body)
        except (NotFoundError, RequestError) as error:
            if self.name in await served_models(server):
                return  # an earlier try worked, and only its answer was lost
            raise InputError(
                f"vLLM did not load the policy {self._folder}. It needs --enable-lora, "
                "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, a high enough --max-lora-rank, and that "
                f"folder at the same path. ({server_message(error)})"
            ) from error


def named_for_vllm(adapter: Path, base: PinnedModel, copy: Path) -> Path:
    """The adapter under the module names that vLLM looks for: itself, or `copy`, written here.

    Of some vision models, such as Qwen3.5, transformers loads the language model alone, and PEFT
    names the modules after that. vLLM loads the whole model, and would ignore such an adapter.
    """
    config = read_json(files_of(base) / "config.json")
    if not {"text_config", "vision_config"} <= config.keys():
        return adapter
    is_llama = config["model_type"] in ("llama4", "mllama")
    prefix = _PEFT_PREFIX + ("language_model.model." if is_llama else "model.language_model.")
    with (adapter / ADAPTER_FILES[1]).open("rb") as weights:
        # Only the header changes, so this needs no torch, and takes any type of number.
        header = json.loads(weights.read(int.from_bytes(weights.read(_LENGTH_BYTES), "little")))
        renamed = {_TEXT_MODEL_PREFIX.sub(prefix, name): entry for name, entry in header.items()}
        if renamed == header:
            return adapter
        text = json.dumps(renamed).encode()
        text += b" " * (-len(text) % _LENGTH_BYTES)
        copy.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(adapter / ADAPTER_FILES[0], copy / ADAPTER_FILES[0])
        with (copy / ADAPTER_FILES[1]).open("wb") as target:
            target.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
            shutil.copyfileobj(weights, target)
    return copy
