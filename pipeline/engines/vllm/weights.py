"""Replaces all the weights of one vLLM server, and knows which it holds.

The model's name stays the same whatever is loaded under it. So a server that holds ours carries a
tag, as its "weight version", which a restart wipes and which other runs can read.
"""

import asyncio
import logging
from pathlib import Path
from typing import Any

from rollmill.pipeline.engines.base import LaunchPlan, RequestError
from rollmill.pipeline.engines.http.client import Server
from rollmill.pipeline.engines.http.errors import NotFoundError, TransientError, server_message
from rollmill.pipeline.engines.http.pool import ServerPool
from rollmill.pipeline.engines.vllm.policy_check import PolicyCheck
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.models.identity import PinnedModel, resolve_model
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.processes.shutdown import extended_grace_period

log = logging.getLogger(__name__)

_TAG_PREFIX = "rollmill run "
_DEFAULT_VERSION = "default"  # vLLM's own, at its start
_RESTORE_TIMEOUT_S = 300


class ServerWeights:
    """A folder of None means the base model. No request may be in flight during `load`."""

    def __init__(
        self,
        server: Server,
        pool: ServerPool,
        base: PinnedModel,
        info: Any,
        plan: LaunchPlan,
        check: PolicyCheck,
    ) -> None:
        self.name: str = info["id"]
        self._server, self._pool, self._base, self._check = server, pool, base, check
        self._started_with: str = info.get("root") or base.name
        self._tag = f"{_TAG_PREFIX}{plan.logs.parent} ({plan.role})"
        self._folder: Path | None = None
        self._known, self._used_by_other_run = True, False
        self._dev_routes_error: str | None = None
        self._needs_dev_routes = plan.whole_weights

    async def inspect(self) -> None:
        try:
            tag = await self._read_tag(self._server)
        except (TransientError, RequestError, InputError) as error:  # a proxy may pass only /v1
            self._dev_routes_error = server_message(error)
        else:
            self._refuse_other_runs_weights(tag)
            self._known = tag is None  # else this run left them there, when it was killed
        if self._needs_dev_routes:  # now, rather than after a round is paid for
            self._require_dev_routes()
            await self._refuse_tied_weights_on_a_cpu()

    def holds(self, folder: Path | None) -> bool:
        return self._known and self._folder == folder

    async def check(self) -> None:
        """After a reply: if `holds` is still true, these weights made all of that reply."""
        if self._folder or self._dev_routes_error is None:
            tag = await self._read_tag(self._server)
            self._refuse_other_runs_weights(tag)
            if tag != (self._tag if self._folder else None):
                self._known = False

    async def load(self, policy: Policy | None) -> None:
        """A whole policy, or the base model."""
        folder = policy.folder if policy else None
        if self.holds(folder):
            return
        self._refuse_other_runs_weights(await self._pool.send(self._read_tag, only=self._server))
        self._require_dev_routes()
        if policy and not self._check.knows_base:
            await self.load(None)
            await self._pool.send(lambda _: self._check.measure_base(), only=self._server)
        source = str(folder) if folder else await asyncio.to_thread(self._base_source)
        self._known = False
        # Tagged first, so that no crash, ours or the server's, leaves changed weights untagged.
        await self._post("/update_weight_version", {"new_version": self._tag})
        try:
            reload = {"method": "reload_weights", "kwargs": {"weights_path": source}}
            await self._post("/collective_rpc", reload)
        except RequestError as error:
            cause = f"it did not load {source}, which it must see at that path: {error}"
            raise RequestError(error.status, cause) from error.__cause__
        await self._pool.send(_reset_prefix_cache, only=self._server)
        try:
            await self._pool.send(lambda _: self._check.verify_weights(policy), only=self._server)
        except RollmillError:
            if await self._pool.send(self._read_tag, only=self._server) == self._tag:
                raise
            return  # it restarted meanwhile, and the next request loads them again
        if folder is None:
            await self._post("/update_weight_version", {"new_version": _DEFAULT_VERSION})
        self._folder, self._known = folder, True

    async def restore(self) -> None:
        """Leaves a user's server as it was found, or says that it is not."""
        if self._used_by_other_run:
            return
        try:
            with extended_grace_period():
                await asyncio.wait_for(self.load(None), _RESTORE_TIMEOUT_S)
        except (TimeoutError, RequestError, RollmillError) as error:
            log.warning(
                "%s may still answer as %s with this run's weights: restart it. (%s)",
                self._server.url,
                self.name,
                str(error) or "it took too long to load the base model again",
            )

    def _base_source(self) -> str:
        """On reloading, vLLM forgets its --revision and takes a Hub name's default branch."""
        base = self._base
        if base.hub_revision is None or resolve_model(base.name, None) == base:
            return self._started_with
        from huggingface_hub import snapshot_download

        files = ["*.safetensors", "*.json"]
        try:
            return snapshot_download(base.name, revision=base.revision, allow_patterns=files)
        except Exception as error:  # the client has many kinds, from several HTTP libraries
            raise RollmillError(f"Cannot download {base.name}: {error}") from error

    def _require_dev_routes(self) -> None:
        if self._dev_routes_error is not None:
            raise InputError(
                f"{self._server.url} cannot take a policy with all weights trained. Start vLLM "
                "with VLLM_SERVER_DEV_MODE=1 and --host 127.0.0.1, as no key guards the routes "
                "that this opens; or leave out --base-url, and rollmill starts one. "
                f"(/weight_info: {self._dev_routes_error})"
            )

    async def _refuse_tied_weights_on_a_cpu(self) -> None:
        """There, vLLM goes on using its packed copy of the old output layer."""
        try:
            info = await self._server.fetch(f"{self._server.root}/server_info")
        except (TransientError, RequestError, InputError):
            return
        if b"device_config=cpu" in info:
            from transformers import AutoConfig

            config = AutoConfig.from_pretrained(self._base.name, **self._base.loading_options)
            if getattr(config, "tie_word_embeddings", False):
                raise InputError(
                    f"On a CPU, vLLM does not reload the tied output layer of {self._base.name}, "
                    "so it cannot take a policy with all weights trained. Use --engine embedded."
                )

    def _refuse_other_runs_weights(self, tag: str | None) -> None:
        if tag not in (None, self._tag):
            self._known, self._used_by_other_run = False, True
            raise InputError(
                f"{self._server.url} holds the weights of the {tag}, not those of {self.name}. "
                "If that run is over, restart the server; if not, use another."
            )

    async def _post(self, route: str, body: dict[str, Any]) -> None:
        url = self._server.root + route
        await self._pool.send(lambda server: server.fetch(url, body), only=self._server)

    async def _read_tag(self, server: Server) -> str | None:
        try:
            version = await server.fetch_json(
                f"{server.root}/weight_info", None, lambda reply: str(reply["weight_version"])
            )
        except NotFoundError as error:  # no dev mode, so it has what it was started with
            self._dev_routes_error = server_message(error)
            return None
        self._dev_routes_error = None
        return version if version.startswith(_TAG_PREFIX) else None


async def _reset_prefix_cache(server: Server) -> None:
    if not await server.fetch_json(f"{server.root}/reset_prefix_cache", {}, lambda r: r["success"]):
        raise TransientError(
            f"{server.url} did not drop the prompts that it cached with the old weights, "
            "as other requests are running on it"
        )
