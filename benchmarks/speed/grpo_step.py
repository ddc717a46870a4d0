"""A GRPO step on 8 groups of 8 with short replies: sample, score and update."""

from collections.abc import Iterator

from speed.model_turns import side_by_side
from speed.model_work import Work
from speed.rows import Row


def measure(repeats: int, device: str = "cpu") -> Iterator[Row]:
    work = Work(repeats, trains=True, device=device, peer_batch=8 if device == "cpu" else 64)
    ours, theirs = side_by_side(work)
    yield Row(
        "A GRPO step on 8 groups of 8, short replies",
        ours["seconds"],
        "s",
        "TRL",
        theirs["seconds"],
        target=12,
        lower_is_better=True,
        note=f"SmolLM2-135M on {device}",
    )
