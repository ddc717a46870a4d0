"""What rollmill and its peers are each asked to do with a model."""

from dataclasses import dataclass

PREFILL = "<answer>"
GROUP_SIZE = 8
LEVEL = 1
SEED = 0
TEMPERATURE = 1.0
LORA_RANK, LORA_ALPHA = 16, 32
LEARNING_RATE = 1e-5


@dataclass(frozen=True)
class Work:
    steps: int
    trains: bool
    device: str = "cpu"
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    groups: int = 8
    max_tokens: int = 16
    fills_limit: bool = False
    """No token ends a reply."""
    peer_batch: int = 8
    """Rows in one of TRL's backward passes, or in one call of `generate`."""
    micro_batch_tokens: int | None = None
    """Ours. None leaves the recipe's."""

    @property
    def rollouts(self) -> int:
        return self.groups * GROUP_SIZE
