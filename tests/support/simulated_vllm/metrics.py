"""The text of /metrics, with vLLM 0.32's names and labels."""

import json


def metrics_text(model, scheduler, finish_reasons):
    counters, lines, typed = scheduler.counters, [], set()

    def add(name, value, **labels):
        if name not in typed:
            typed.add(name)
            lines.append(f"# TYPE vllm:{name} {'counter' if name.endswith('_total') else 'gauge'}")
        labels |= {"engine": 0} | ({} if name.endswith("_info") else {"model_name": model})
        listed = (
            f"{k}={json.dumps(str(v), ensure_ascii=False)}" for k, v in sorted(labels.items())
        )
        lines.append(f"vllm:{name}{{{','.join(listed)}}} {float(value)}")

    add("num_requests_running", len(scheduler.running))
    add("num_requests_waiting", len(scheduler.waiting))
    add("engine_sleep_state", not scheduler.is_paused, sleep_state="awake")
    add("engine_sleep_state", scheduler.is_paused, sleep_state="weights_offloaded")
    add("kv_cache_usage_perc", scheduler.usage)
    add("prefix_cache_queries_total", counters.prompt_tokens * scheduler.prefix_caching)
    add("prefix_cache_hits_total", counters.cached_tokens)
    add("num_preemptions_total", counters.preemptions)
    add("prompt_tokens_total", counters.prompt_tokens)
    computed = counters.prompt_tokens - counters.cached_tokens
    add("prompt_tokens_by_source_total", computed, source="local_compute")
    add("prompt_tokens_by_source_total", counters.cached_tokens, source="local_cache_hit")
    add("prompt_tokens_cached_total", counters.cached_tokens)
    add("generation_tokens_total", counters.generated)
    for reason in ("stop", "length", "abort"):
        add("request_success_total", finish_reasons[reason], finished_reason=reason)
    add(
        "cache_config_info",
        1,
        block_size=scheduler.block_size,
        num_gpu_blocks=scheduler.blocks,
        kv_cache_size_tokens=scheduler.blocks * scheduler.block_size,
        enable_prefix_caching=scheduler.prefix_caching,
    )
    return "\n".join(lines) + "\n"
