"""What a vLLM server says of itself at /metrics."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from rollmill.pipeline.engines.admission import Admission
from rollmill.pipeline.engines.base import RequestError
from rollmill.pipeline.engines.http.client import PARSE_ERRORS, Extension, Server
from rollmill.pipeline.engines.http.errors import TransientError
from rollmill.pipeline.errors import RollmillError

POLL_INTERVAL_S = 0.5
# The rest is hundreds of lines of histograms, which would be slow to parse every second.
_READ = re.compile(
    r"^vllm:(?:cache_config_info|kv_cache_usage_perc|num_requests_waiting|generation_tokens_total"
    r"|num_preemptions_total)[{ ].*",
    re.MULTILINE,
)


@dataclass(frozen=True)
class ServerMetrics:
    """Over all of its data-parallel engines."""

    cache_tokens: int
    used_tokens: float
    """Of the KV cache, by running requests. What it keeps only as a prefix counts as free."""
    block_size: int
    caches_prefixes: bool
    """For a reply's next request. With several engines, that goes to the least busy."""
    waiting: int
    generated_tokens: float
    """Since it started, as is the next."""
    preemptions: float
    """No counter of vLLM's has the tokens that these make it compute again."""


class MetricsMonitor:
    """Keeps admission informed of the servers' caches, while they have replies of ours."""

    def __init__(self, admission: Admission, counts: dict[str, float]) -> None:
        self._admission, self._counts, self._workers = admission, counts, 1
        self.latest: dict[Server, ServerMetrics] = {}
        """Empty unless every server has metrics."""
        self._polling: dict[Server, asyncio.Task[None]] = {}

    def start(self, servers: Sequence[Server], found: Sequence[ServerMetrics | None]) -> None:
        if all(found):
            self.latest = dict(zip(servers, filter(None, found), strict=True))
            self.share(self._workers)
            self._counts.setdefault("preemptions", 0)

    def share(self, workers: int) -> None:
        """So many use these servers, and each gets an equal part of a cache."""
        self._workers = workers
        for server, metrics in self.latest.items():
            self._admission.set_cache(server, metrics.cache_tokens / workers)

    def watch(self, server: Server) -> None:
        if self.latest and (server not in self._polling or self._polling[server].done()):
            self._polling[server] = asyncio.create_task(self._poll(server))

    def while_generating(self, server: Server, times: int) -> Extension:
        """A request's time is extended up to so many times, if its server has not stood still."""
        seen, left = self.latest.get(server), times

        def extends() -> bool:
            nonlocal seen, left
            before, seen, left = seen, self.latest.get(server), left - 1
            is_stuck = before and seen and before.generated_tokens == seen.generated_tokens
            return left >= 0 and not is_stuck

        return extends

    async def close(self) -> None:
        for task in self._polling.values():
            task.cancel()
        await asyncio.gather(*self._polling.values(), return_exceptions=True)

    async def _poll(self, server: Server) -> None:
        while not self._admission.is_idle:
            await asyncio.sleep(POLL_INTERVAL_S)
            if metrics := await fetch_metrics(server):
                new = max(0, metrics.preemptions - self.latest[server].preemptions)
                self._counts["preemptions"] += new / self._workers
                self.latest[server] = metrics
                self._admission.set_cache(server, metrics.cache_tokens / self._workers)
                used = metrics.used_tokens / self._workers
                self._admission.observe(server, used, has_queue=metrics.waiting > 0)


async def fetch_metrics(server: Server) -> ServerMetrics | None:
    """None if it is down or has none, as behind a gateway or with --disable-log-stats."""
    try:
        return read_metrics((await server.fetch(server.root + "/metrics")).decode())
    except (TransientError, RequestError, RollmillError, *PARSE_ERRORS):
        return None


def read_metrics(text: str) -> ServerMetrics:
    samples: dict[str, list[Sample]] = defaultdict(list)
    for family in text_string_to_metric_families("\n".join(_READ.findall(text))):
        for sample in family.samples:
            samples[sample.name.removeprefix("vllm:")].append(sample)
    config, usage = samples["cache_config_info"][0].labels, samples["kv_cache_usage_perc"]
    block_size = int(config["block_size"])
    # Blocks are summed over the engines, and are not tokens in a model with several kinds of layer.
    of_an_engine = config.get("kv_cache_size_tokens", "")
    if of_an_engine.isdecimal():
        tokens = int(of_an_engine) * len(usage)
    else:
        tokens = int(config["num_gpu_blocks"]) * block_size
    return ServerMetrics(
        cache_tokens=tokens,
        used_tokens=tokens * fmean(own.value for own in usage),
        block_size=block_size,
        caches_prefixes=config["enable_prefix_caching"] == "True" and len(usage) == 1,
        waiting=int(sum(own.value for own in samples["num_requests_waiting"])),
        generated_tokens=sum(own.value for own in samples["generation_tokens_total"]),
        preemptions=sum(own.value for own in samples["num_preemptions_total"]),
    )
