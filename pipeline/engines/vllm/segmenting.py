"""Which of vLLM's requests can be split into segments without changing the reply."""

from collections.abc import Collection
from functools import partial

from rollmill.pipeline.engines.replies import Segmenting
from rollmill.pipeline.engines.token_engine import UNCACHED_SEGMENT_TOKENS
from rollmill.pipeline.engines.vllm.metrics import ServerMetrics
from rollmill.pipeline.models.chat_format import ChatFormat
from rollmill.pipeline.recipe.engine import EngineSettings

_WITH_PREFIX_CACHE = 192
# These treat a token alike in the prompt and in the reply. Any other field may not, as the presence
# and frequency penalties, `min_tokens` and grammars do not.
_SAME_IN_SEGMENTS = {
    *("repetition_penalty", "min_p", "logit_bias", "allowed_token_ids", "ignore_eos"),
    *("stop", "stop_token_ids", "include_stop_str_in_output", "skip_special_tokens"),
    *("priority", "cache_salt", "user"),
}


def can_split(settings: EngineSettings) -> bool:
    counts_requests = settings.requests_per_minute and not settings.segment_tokens
    return settings.extra_body.keys() <= _SAME_IN_SEGMENTS and not counts_requests


def segmenting_for(
    settings: EngineSettings, chat: ChatFormat, servers: Collection[ServerMetrics]
) -> Segmenting:
    body = settings.extra_body
    is_cached = bool(servers) and all(own.caches_prefixes for own in servers)
    stop = body.get("stop")
    stops = [str(own) for own in (stop if isinstance(stop, list) else [stop]) if own]
    return Segmenting(
        settings.segment_tokens or (_WITH_PREFIX_CACHE if is_cached else UNCACHED_SEGMENT_TOKENS),
        max(own.block_size for own in servers) if is_cached and not settings.segment_tokens else 1,
        partial(_stop_within, chat, stops, bool(body.get("skip_special_tokens", True))),
    )


def _stop_within(
    chat: ChatFormat, stops: list[str], skips_special: bool, before: list[int], new: list[int]
) -> int | None:
    """vLLM looks only in the text of one request."""
    reach = max((len(stop.encode()) for stop in stops), default=0)  # a token has a byte or more

    def has_stop(count: int) -> bool:
        text = chat.decode(before[-reach:] + new[:count], skip_special=skips_special)
        return any(stop in text for stop in stops)

    if not stops or not has_stop(reach):
        return None
    return next(filter(has_stop, range(1, reach + 1)))
