"""What a vLLM server says of itself at /metrics."""

import re
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from rollmill.pipeline.engines.base import RequestError
from rollmill.pipeline.engines.http.client import PARSE_ERRORS, Server
from rollmill.pipeline.errors import RollmillError

# The rest is hundreds of lines of histograms, which would be slow to parse every second.
_READ = re.compile(
    r"^vllm:(?:cache_config_info|kv_cache_usage_perc|num_requests_waiting|generation_tokens_total)"
    r"[{ ].*",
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
    waiting: int
    generated_tokens: float
    """Since it started."""


async def fetch_metrics(server: Server) -> ServerMetrics | None:
    """None if it has none, as behind a gateway or with --disable-log-stats."""
    try:
        return read_metrics((await server.fetch(server.root + "/metrics")).decode())
    except (RequestError, RollmillError, *PARSE_ERRORS):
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
        caches_prefixes=config["enable_prefix_caching"] == "True",
        waiting=int(sum(own.value for own in samples["num_requests_waiting"])),
        generated_tokens=sum(own.value for own in samples["generation_tokens_total"]),
    )
