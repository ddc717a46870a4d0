"""How long a step takes and how much the cache holds, from public specifications."""

from dataclasses import dataclass

# Qwen3-4B in bfloat16: 36 layers, with 32 query heads and 8 key-value heads of 128.
PARAMETERS = 4.02e9
WEIGHT_BYTES = 2 * PARAMETERS
KV_BYTES = 36 * 2 * 8 * 128 * 2
ATTENTION_FLOPS = 36 * 4 * 32 * 128  # for each pair of tokens

# These are assumed, and were not measured on a GPU.
BANDWIDTH_REACHED, FLOPS_REACHED = 0.8, 0.5
STEP_OVERHEAD_S, SEQUENCE_OVERHEAD_S, ADMISSION_OVERHEAD_S = 1e-3, 5e-6, 2e-4
ADAPTER_LOAD_S, WEIGHTS_LOAD_S, SLEEP_S, WAKE_S = 0.3, 5.0, 1.5, 1.0


@dataclass(frozen=True)
class Card:
    name: str
    mebibytes: int
    bandwidth: float
    flops: float
    """Dense, in bfloat16."""
    reserved_bytes: float
    """Assumed, for activations and CUDA graphs."""
    max_num_seqs: int
    max_num_batched_tokens: int
    """This and the last are vLLM's defaults on it."""

    def cache_tokens(self, utilization=0.92, tensor_parallel=1):
        on_each = utilization * self.mebibytes * 2**20 - self.reserved_bytes
        return int((on_each * tensor_parallel - WEIGHT_BYTES) / KV_BYTES)


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", 81_559, 3.35e12, 989e12, 5.4e9, 1024, 8192),
    "4090": Card("NVIDIA GeForce RTX 4090", 24_564, 1.008e12, 165e12, 1.5e9, 256, 2048),
}


class StepTime:
    """Reading and computing are added up. Tensor parallelism divides both, and costs nothing."""

    def __init__(self, card, tensor_parallel=1):
        bandwidth = card.bandwidth * BANDWIDTH_REACHED * tensor_parallel
        flops = card.flops * FLOPS_REACHED * tensor_parallel
        self._step = STEP_OVERHEAD_S + WEIGHT_BYTES / bandwidth
        self._read, self._token = KV_BYTES / bandwidth, 2 * PARAMETERS / flops
        self._pair = ATTENTION_FLOPS / flops

    def decode(self, sequences, context, steps=1):
        """`context` is the batch's tokens before the first of the steps."""
        read = steps * context + sequences * steps * (steps + 1) / 2
        each = self._step + sequences * (self._token + SEQUENCE_OVERHEAD_S)
        return steps * each + read * self._read

    def prefill(self, start, end):
        """What these positions of one sequence add to a step."""
        count = end - start
        attention = (count - 1) * (start + end) / 2 * self._pair
        return SEQUENCE_OVERHEAD_S + end * self._read + count * self._token + attention
