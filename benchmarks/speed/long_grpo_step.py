"""A GRPO step in which every reply has 256 tokens: its time and its peak of memory."""

from collections.abc import Iterator

from speed.model_turns import side_by_side
from speed.model_work import GROUP_SIZE, Work
from speed.rows import Row

_REPLY_TOKENS = 256


def measure(repeats: int, groups: int = 8, device: str = "cpu") -> Iterator[Row]:
    peer_batch, micro_batch_tokens = (4, 1200) if device == "cpu" else (GROUP_SIZE, 4096)
    work = Work(
        repeats,
        trains=True,
        device=device,
        groups=groups,
        max_tokens=_REPLY_TOKENS,
        fills_limit=True,
        peer_batch=peer_batch,
        micro_batch_tokens=micro_batch_tokens,
    )
    ours, theirs = side_by_side(work)
    step = f"A GRPO step on {groups} groups of {GROUP_SIZE}, replies of {_REPLY_TOKENS} tokens"
    for name, figure, unit, target in [
        (step, "seconds", "s", 1.5),
        (f"{step}: peak memory", "peak_mib", "MiB", 1),
    ]:
        note = f"SmolLM2-135M on {device}"
        yield Row(name, ours[figure], unit, "TRL", theirs[figure], target, True, note)
