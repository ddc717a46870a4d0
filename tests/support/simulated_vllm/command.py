"""A simulated vLLM from vLLM's own command line, as rollmill starts it."""

import argparse
import asyncio
import json
import sys

from support.simulated_vllm.hardware import CARDS
from support.simulated_vllm.replies import Lengths
from support.simulated_vllm.scheduler import Scheduler
from support.simulated_vllm.server import SimulatedVllm
from support.simulated_vllm.serving import serving


def from_arguments(arguments, card="h100", lengths=None, **options):
    """The server and its address. Flags that change nothing here are ignored."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--model", required=True)
    parser.add_argument("--uds")
    parser.add_argument("--gpu-memory-utilization", type=float, default=0.92)
    parser.add_argument("--max-model-len", type=lambda n: int(n) if n.isdecimal() else None)
    for flag in ("--num-gpu-blocks-override", "--max-num-seqs", "--max-num-batched-tokens"):
        parser.add_argument(flag, type=int)
    defaults = {"--port": 8000, "--block-size": 16, "--max-loras": 1, "--tensor-parallel-size": 1}
    for flag, default in defaults.items():
        parser.add_argument(flag, type=int, default=default)
    for flag in (
        "--no-enable-prefix-caching",
        "--disable-log-stats",
        "--enable-prompt-tokens-details",
    ):
        parser.add_argument(flag, action="store_true")
    given, _ = parser.parse_known_args(arguments)
    tokens = CARDS[card].cache_tokens(given.gpu_memory_utilization, given.tensor_parallel_size)
    blocks, context = (
        given.num_gpu_blocks_override or tokens // given.block_size,
        given.max_model_len or 40_960,
    )
    if blocks * given.block_size < context:
        parser.error(f"the KV cache is too small for one sequence of {context} tokens")
    scheduler = Scheduler(
        CARDS[card],
        blocks=blocks,
        block_size=given.block_size,
        max_num_seqs=given.max_num_seqs,
        max_num_batched_tokens=given.max_num_batched_tokens,
        max_loras=given.max_loras,
        prefix_caching=not given.no_enable_prefix_caching,
        tensor_parallel=given.tensor_parallel_size,
    )
    server = SimulatedVllm(
        given.model,
        scheduler,
        lengths=Lengths(**lengths or {}),
        max_model_len=context,
        has_metrics=not given.disable_log_stats,
        prompt_tokens_details=given.enable_prompt_tokens_details,
        **options,
    )
    return server, {"unix_socket": given.uds, "port": given.port}


async def _main(options, *arguments):
    server, address = from_arguments(arguments, **json.loads(options))
    async with serving(server, **address):
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
