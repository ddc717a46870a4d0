"""The `vllm` engine: token ids in, exact token ids and log-probabilities out."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any, TypeVar

from rollmill.pipeline.engines.admission import Admission
from rollmill.pipeline.engines.base import (
    Engine,
    EngineLoad,
    LaunchPlan,
    RequestError,
    Sample,
    SampleRequest,
)
from rollmill.pipeline.engines.cache_use import held
from rollmill.pipeline.engines.devices import has_gpu
from rollmill.pipeline.engines.http.client import Extension, Server
from rollmill.pipeline.engines.http.errors import NotFoundError, RefusedError, TransientError
from rollmill.pipeline.engines.http.open_files import room_for_connections
from rollmill.pipeline.engines.http.pool import ServerPool, no_server_error
from rollmill.pipeline.engines.replies import Choice, PartialReply
from rollmill.pipeline.engines.token_engine import TokenEngine
from rollmill.pipeline.engines.vllm import protocol
from rollmill.pipeline.engines.vllm.adapters import Adapter
from rollmill.pipeline.engines.vllm.launcher import ManagedServers, vllm_python
from rollmill.pipeline.engines.vllm.metrics import MetricsMonitor, fetch_metrics
from rollmill.pipeline.engines.vllm.policy_check import PolicyCheck
from rollmill.pipeline.engines.vllm.segmenting import can_split, segmenting_for
from rollmill.pipeline.engines.vllm.weights import ServerWeights
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.hashing import stable_seed
from rollmill.pipeline.models.chat_format import EncodedPrompt
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.models.probe import probe_tokens
from rollmill.pipeline.models.token_sequence import TokenSequence
from rollmill.pipeline.recipe.engine import EngineSettings, SamplingSettings
from rollmill.pipeline.recipe.secrets import with_variables
from rollmill.pipeline.recipe.server_args import ServerArgs

log = logging.getLogger(__name__)

_T = TypeVar("_T")

_LAST_UNLOAD_S = 3


class VllmEngine(TokenEngine):
    _plan: LaunchPlan

    def __init__(self, settings: EngineSettings) -> None:
        if not settings.base_url:
            vllm_python(settings)  # refuses before anything is downloaded
        super().__init__(settings)
        self._managed = ManagedServers()
        self._pool = ServerPool(settings.base_url, settings)
        self._weights: dict[Server, ServerWeights] = {}
        self._checks: dict[Server, PolicyCheck] = {}
        self._whole = self.policy.whole  # kept, as the policy's folder may be removed while in use
        self._adapter: Adapter | None = None
        self._unloading: set[asyncio.Task[None]] = set()
        self._takes_schema: bool | None = None
        self._only_request: asyncio.Lock | None = None
        self._admission = Admission(lambda: self._pool.request_limits())
        self._monitor = MetricsMonitor(self._admission, self.counts)
        self._tell_cached: set[Server] = set()
        # Each reply in flight has a connection, so `concurrency` does not bound them.
        self._connections = asyncio.Semaphore(room_for_connections())

    def share_servers(self, other: Engine) -> None:
        assert isinstance(other, VllmEngine)
        self._managed = other._managed

    def start_servers(self, plan: LaunchPlan) -> None:
        if not self.settings.base_url:
            self._managed.start(self.settings, self.base, plan)

    def launch(self, plan: LaunchPlan) -> None:
        self._plan = plan
        if self.settings.base_url:
            return
        if plan.role == "teacher" and plan.adapter_rank and not has_gpu():
            self._only_request = asyncio.Lock()
        self.start_servers(plan)
        self._managed.wait_until_ready(self.settings.server.start_timeout_s)
        urls = [server.url for server in self._managed.started]
        self._pool = ServerPool(urls, self.settings)

    def max_samples_per_request(self, sampling: SamplingSettings) -> int:
        return 1 if sampling.temperature == 0 else sampling.group_size

    @property
    def longest_given(self) -> int | None:
        return self.context_length and self.context_length - 1  # it samples one token more

    def load(self) -> EngineLoad:
        if self._requests.is_drained:
            return EngineLoad()
        return self._pool.load(self._admission.queued)

    async def sleep(self) -> None:
        if self._managed.started:
            await super().sleep()

    def share_limits(self, place: int, among: int) -> None:
        self._pool.share_limits(place, among)
        self._monitor.share(among)

    async def close(self) -> None:
        try:
            if not self._managed.started:
                self._unload_later(self._adapter)
                if self._unloading:
                    await asyncio.wait(self._unloading, timeout=_LAST_UNLOAD_S)
                await asyncio.gather(*(weights.restore() for weights in self._weights.values()))
        finally:
            for task in self._unloading:
                task.cancel()
            stopping = (asyncio.to_thread(server.stop) for server in self._managed.started)
            await self._monitor.close()
            await asyncio.gather(self._pool.close(), *stopping)

    async def _load_policy(self, policy: Policy) -> None:
        with self._failure_explained("be made ready to sample"):
            if self._managed.is_asleep:
                await self._post_to_all("/wake_up")
                self._managed.is_asleep = False
            self._managed.users.add(self)
            if self.logprobs_mode is None:
                await self._inspect_servers()
            if self._asleep and policy == self.policy:
                return
            whole = policy.whole
            # In a batch with adapters, vLLM on a CPU gives the base's requests the last slot's.
            leaves_adapters = self._adapter and not policy.adapter
            if not leaves_adapters and all(w.holds(whole) for w in self._weights.values()):
                await self._switch(policy)
                return
            async with self._requests.drained():
                await self._pool.broadcast(
                    lambda server: self._weights[server].load(policy if whole else None)
                )
                await self._switch(policy)

    async def _switch(self, policy: Policy) -> None:
        adapter = None
        if policy.adapter:
            adapter = Adapter(policy, self.base, self._pool, self._checks, self._plan)
        try:
            if adapter:
                await adapter.load(self._requests)
            self.policy, self._whole = policy, policy.whole
            self._adapter, adapter = adapter, self._adapter
        finally:
            self._unload_later(adapter)  # the old one, or the new one if a server refused it

    def _unload_later(self, adapter: Adapter | None) -> None:
        if adapter:
            task = asyncio.create_task(adapter.unload())
            self._unloading.add(task)
            task.add_done_callback(self._unloading.discard)

    async def _free_memory(self) -> None:
        self._managed.users.discard(self)
        if (
            self._managed.users or self._managed.is_asleep
        ):  # the last to finish its requests does it
            return
        # Level 1 keeps the weights and adapters in host memory, so they wake as they were.
        with self._failure_explained("give the GPU to the trainer"):
            await self._post_to_all("/sleep?level=1")
        self._managed.is_asleep = True

    async def _post_to_all(self, route: str) -> None:
        async def post(server: Server) -> None:
            await self._pool.send(lambda one: one.fetch(one.root + route, {}), only=server)

        await self._pool.broadcast(post)

    def _may_split(self, request: SampleRequest) -> bool:
        return super()._may_split(request) and can_split(self.settings) and not request.schema

    def _server_with(self, history: Sequence[int]) -> object:
        return self._pool.server_with(history)

    async def _score(self, request: SampleRequest) -> list[Sample]:
        async def score(sent: SampleRequest, server: Server) -> list[Sample]:
            _, scores = await self._with_policy(partial(self._logprobs_of, sent), server)
            return self.scored_samples(sent, scores)

        return await self._pool.sample(request, score)

    async def _sample_segment(
        self, request: SampleRequest, prompt: EncodedPrompt, replies: list[PartialReply], size: int
    ) -> tuple[Policy, list[Choice]]:
        first, claims = replies[0], [own.claim for own in replies]
        done, tokens = len(first.token_ids), prompt.token_ids + first.token_ids
        segment = replace(
            request,
            sampling=request.sampling.model_copy(update={"max_tokens": size}),
            count=len(replies),
            history=tokens if done else request.history,
            # With the same seed, each segment would repeat the random numbers of the first.
            seed=stable_seed(first.seed, done) if done else first.seed,
            top_tokens=0 if done else request.top_tokens,
            # The grammar starts at the first sampled token, even amid a prefill or a think tag.
            schema=None if prompt.opening else request.schema,
        )
        results: list[tuple[Server, Policy, list[Choice]]] = []

        async def send(sent: SampleRequest, adapter: Adapter | None, to: Server) -> list[Choice]:
            with held(claims if sent is segment else (), is_held=False):
                return await self._complete_with_schema(sent, tokens, adapter, to)

        async def attempt(sent: SampleRequest, server: Server) -> list[Sample]:
            self._monitor.watch(server)
            policy, choices = await self._with_policy(partial(send, sent), server)
            if sent is segment:  # and not a health check
                results.append((server, policy, choices))
            return [
                Sample(
                    finish_reason=reason,
                    prompt_token_ids=tokens,
                    completion_token_ids=token_ids,
                    prompt_tokens=0 if done else len(tokens),
                    completion_tokens=len(token_ids),
                )
                for token_ids, _, reason, _ in choices
            ]

        weight = 1 if len(replies) == request.count else Fraction(len(replies), request.count)
        with held(claims):
            async with self._connections:
                await self._pool.sample(
                    segment,
                    attempt,
                    prefer=first.claim.server,
                    is_admitted=bool(self._monitor.latest),
                    weight=weight,
                )
        server, policy, choices = results.pop()
        if segment.history and server not in self._tell_cached:
            self._count_uncached(first, server, policy)
        for reply in replies:
            reply.claim.server = server
        return policy, choices

    def _count_uncached(self, reply: PartialReply, server: Server, policy: Policy) -> None:
        """Without the server's word: the reply's own tokens, where it cannot have had them."""
        self.counts["inexact_requests"] += 1
        metrics = self._monitor.latest.get(server)
        if reply.segments and (
            reply.segments[-1].policy_id != policy.policy_id
            or reply.claim.server not in (server, None)
            or (metrics and not metrics.caches_prefixes)
        ):
            self.counts["computed_again"] += len(reply.token_ids) - 1

    async def _with_policy(
        self, send: Callable[[Adapter | None, Server], Awaitable[_T]], server: Server
    ) -> tuple[Policy, _T]:
        """Sends one request, and tells which policy answered it."""
        weights = self._weights[server]
        async with self._requests.admit():
            policy, whole, adapter = self.policy, self._whole, self._adapter
            if weights.holds(whole):
                async with adapter.requests.admit() if adapter else contextlib.nullcontext():
                    answer = await send(adapter, server)
                if not self._managed.started:  # which is never restarted, nor used by another run
                    await weights.check()
                if weights.holds(whole):
                    return policy, answer
        async with self._policy_lock:
            if not weights.holds(self._whole):
                async with self._requests.drained():
                    await weights.load(self.policy if self._whole else None)
        raise TransientError(f"{server.url} had lost the policy's weights")

    async def _complete_with_schema(
        self, request: SampleRequest, tokens: list[int], adapter: Adapter | None, server: Server
    ) -> list[Choice]:
        if not request.schema:
            return await self._complete(request, tokens, adapter, server)
        plain = partial(self._complete, replace(request, schema=None), tokens, adapter, server)
        if self._takes_schema is False:
            return await plain()
        try:
            choices = await self._complete(request, tokens, adapter, server)
        except RefusedError as refusal:
            if self._takes_schema:
                raise
            choices = await plain()
            if self._takes_schema is None:
                self._takes_schema = False
                log.warning("The schema is validated, but not enforced by vLLM: %s", refusal)
            return choices
        self._takes_schema = True
        return choices

    async def _complete(
        self, request: SampleRequest, tokens: list[int], adapter: Adapter | None, server: Server
    ) -> list[Choice]:
        body = {
            "prompt": tokens,
            "max_tokens": (most := request.sampling.max_tokens),
            "stop_token_ids": sorted(self.format.stop_ids),
            **protocol.sampling_fields(request),
            **({"structured_outputs": {"json": request.schema}} if request.schema else {}),
        }

        def read(reply: Any) -> tuple[list[Choice], int | None]:
            choices = protocol.read_choices(reply, has_top_tokens=bool(request.top_tokens))
            return choices, protocol.cached_tokens(reply)

        # A reply that cannot be split gets the time of as many segments.
        times = most // self._segmenting.tokens - 1
        extends = self._monitor.while_generating(server, times) if times > 0 else None
        choices, cached = await self._post(body, read, adapter, server, extends)
        if cached is not None:
            self._tell_cached.add(server)
            # The last token that was sampled is computed only now.
            self.counts["computed_again"] += max(0, len(request.history) - 1 - cached)
        return choices[: request.count]

    async def _logprobs_of(
        self, request: SampleRequest, adapter: Adapter | None, server: Server
    ) -> list[list[float]]:
        async def scores_of(given: Sequence[TokenSequence]) -> list[list[float]]:
            read = partial(protocol.read_scores, given=given)
            return await self._post(protocol.scoring_fields(given), read, adapter, server)

        if self._only_request is None:
            return await scores_of(request.given)
        # On a CPU, `prompt_logprobs` beside any other sequence ends a server that has LoRA on.
        async with self._only_request:
            return [(await scores_of([own]))[0] for own in request.given]

    async def _post(
        self,
        body: dict[str, Any],
        read: Callable[[Any], _T],
        adapter: Adapter | None,
        server: Server,
        extends: Extension | None = None,
    ) -> _T:
        model = adapter.name if adapter else self._weights[server].name
        body = {"model": model, **body, **with_variables(self.settings.extra_body)}
        try:
            return await server.fetch_json("/completions", body, read, extends)
        except TransientError:
            if all(process.exit_code() is not None for process in self._managed.started):
                self._raise_if_dead()
            raise
        except NotFoundError as error:
            if adapter is None:
                raise
            if adapter is self._adapter:  # the server restarted; an old one is not needed again
                await adapter.load_if_lost(server)
            raise TransientError(str(error)) from error

    async def _inspect_servers(self) -> None:
        lengths, modes, metrics = [], set(), []
        probe = partial(self._complete, protocol.PROBE, protocol.PROBE_PROMPT, None)
        for server in self._pool.servers:
            try:
                info = await protocol.model_info(server, self.base.name)
            except TransientError as fault:
                self._raise_if_dead()
                raise no_server_error(fault) from None
            tokens = probe_tokens(self.format, info.get("max_model_len"))
            check = self._checks[server] = PolicyCheck(server, info["id"], tokens)
            weights = ServerWeights(server, self._pool, self.base, info, self._plan, check)
            await weights.inspect()
            self._weights[server] = weights
            lengths.append(info.get("max_model_len"))
            [(_, logprobs, *_)] = await self._pool.send(probe, only=server)
            modes.add(protocol.logprobs_mode_of(logprobs))
            metrics.append(await fetch_metrics(server))
        if len(modes) > 1:
            raise InputError("The servers differ in --logprobs-mode: start them all alike.")
        self.logprobs_mode = modes.pop()
        self.counts.setdefault("computed_again", 0)
        self._monitor.start(self._pool.servers, metrics)
        self._segmenting = segmenting_for(self.settings, self.format, self._monitor.latest.values())
        if self._managed.started:  # one that other roles use may allow more
            lengths.append(ServerArgs(self.settings.server.args).context())
        self.context_length = min(filter(None, lengths), default=None)

    @contextlib.contextmanager
    def _failure_explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            self._raise_if_dead()
            raise RollmillError(f"vLLM could not {action}: {error}") from error

    def _raise_if_dead(self) -> None:
        for server in self._managed.started:
            server.raise_if_dead()
