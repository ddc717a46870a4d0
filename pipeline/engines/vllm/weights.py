"""Replaces all the weights of one vLLM server, and knows which it holds.

The model's name stays the same whatever is loaded under it. So a server that holds ours carries a
mark, as its "weight version", which a restart wipes and which other runs can read.
"""

import asyncio
import logging
from pathlib import Path
from typing import Any

from rollmill.pipeline.engines.base import LaunchPlan, RequestError
from rollmill.pipeline.engines.http.client import Server
from rollmill.pipeline.engines.http.errors import NotFoundError, TransientError, said_by_server
from rollmill.pipeline.engines.http.pool import ServerPool
from rollmill.pipeline.engines.vllm.policy_check import PolicyCheck
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.models.identity import PinnedModel, resolve_model
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.processes.shutdown import extended_grace_period

log = logging.getLogger(__name__)

_MARK_PREFIX = "rollmill run "
_UNMARKED = "default"  # vLLM's own, at its start
_RESTORE_TIMEOUT_S = 300


class ServerWeights:
    """A folder of None means the base model. No request may be in flight during `load`."""

    def __init__(
        self,
        server: Server,
        pool: ServerPool,
        base: PinnedModel,
        card: Any,
        plan: LaunchPlan,
        check: PolicyCheck,
    ) -> None:
        self.name: str = card["id"]
        self._server, self._pool, self._base, self._check = server, pool, base, check
        self._started_with: str = card.get("root") or base.name
        self._mark = f"{_MARK_PREFIX}{plan.logs.parent} ({plan.role})"
        self._folder: Path | None = None
        self._known, self._taken = True, False
        self._why_no_routes: str | None = None
        self._needs_routes = plan.whole_weights

    async def inspect(self) -> None:
        try:
            mark = await self._read_mark(self._server)
        except (TransientError, RequestError, InputError) as error:  # a proxy may pass only /v1
            self._why_no_routes = said_by_server(error)
        else:
            self._refuse_anothers(mark)
            self._known = mark is None  # else this run left them there, when it was killed
        if self._needs_routes:  # now, rather than after a round is paid for
            self._require_routes()
            await self._refuse_tied_weights_on_a_cpu()

    def holds(self, folder: Path | None) -> bool:
        return self._known and self._folder == folder

    async def check(self) -> None:
        """After a reply: if `holds` is still true, these weights made all of that reply."""
        if self._folder or self._why_no_routes is None:
            mark = await self._read_mark(self._server)
            self._refuse_anothers(mark)
            if mark != (self._mark if self._folder else None):
                self._known = False

    async def load(self, policy: Policy | None) -> None:
        """A whole policy, or the base model."""
        folder = policy.folder if policy else None
        if self.holds(folder):
            return
        self._refuse_anothers(await self._pool.send(self._read_mark, only=self._server))
        self._require_routes()
        if policy and not self._check.knows_base:
            await self.load(None)
            await self._pool.send(lambda _: self._check.measure_base(), only=self._server)
        source = str(folder) if folder else await asyncio.to_thread(self._base_source)
        self._known = False
        # Marked first, so that no death, ours or the server's, leaves a wrong belief behind.
        await self._post("/update_weight_version", {"new_version": self._mark})
        try:
            reload = {"method": "reload_weights", "kwargs": {"weights_path": source}}
            await self._post("/collective_rpc", reload)
        except RequestError as error:
            cause = f"it did not load {source}, which it must see at that path: {error}"
            raise RequestError(error.status, cause) from error.__cause__
        await self._pool.send(_reset_prefix_cache, only=self._server)
        try:
            await self._pool.send(lambda _: self._check.prove_weights(policy), only=self._server)
        except RollmillError:
            if await self._pool.send(self._read_mark, only=self._server) == self._mark:
                raise
            return  # it restarted meanwhile, and the next request loads them again
        if folder is None:
            await self._post("/update_weight_version", {"new_version": _UNMARKED})
        self._folder, self._known = folder, True

    async def restore(self) -> None:
        """Leaves a user's server as it was found, or says that it is not."""
        if self._taken:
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

    def _require_routes(self) -> None:
        if self._why_no_routes is not None:
            raise InputError(
                f"{self._server.url} cannot take a policy with all weights trained. Start vLLM "
                "with VLLM_SERVER_DEV_MODE=1 and --host 127.0.0.1, as no key guards the routes "
                "that this opens; or leave out --base-url, and rollmill starts one. "
                f"(/weight_info: {self._why_no_routes})"
            )

    async def _refuse_tied_weights_on_a_cpu(self) -> None:
        """There, vLLM goes on using its packed copy of the old output layer."""
        try:
            info = await self._server.call(f"{self._server.root}/server_info")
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

    def _refuse_anothers(self, mark: str | None) -> None:
        if mark not in (None, self._mark):
            self._known, self._taken = False, True
            raise InputError(
                f"{self._server.url} holds the weights of the {mark}, not those of {self.name}. "
                "If that run is over, restart the server; if not, use another."
            )

    async def _post(self, route: str, body: dict[str, Any]) -> None:
        url = self._server.root + route
        await self._pool.send(lambda server: server.call(url, body), only=self._server)

    async def _read_mark(self, server: Server) -> str | None:
        try:
            version = await server.ask(
                f"{server.root}/weight_info", None, lambda reply: str(reply["weight_version"])
            )
        except NotFoundError as error:  # no dev mode, so it has what it was started with
            self._why_no_routes = said_by_server(error)
            return None
        self._why_no_routes = None
        return version if version.startswith(_MARK_PREFIX) else None


async def _reset_prefix_cache(server: Server) -> None:
    if not await server.ask(f"{server.root}/reset_prefix_cache", {}, lambda r: r["success"]):
        raise TransientError(
            f"{server.url} did not drop the prompts that it cached with the old weights, "
            "as other requests are running on it"
        )
