"""A GRPO step on 8 groups of 8 with short replies: sample, score and update."""

from collections.abc import Iterator

from speed.model_turns import side_by_side
from speed.model_work import Work
from speed.rows import Row


def measure(repeats: int, device: str = "cpu") -> Iterator[Row]:
    peer_batch, micro_batch_tokens = (8, 1024) if device == "cpu" else (64, 4096)
    work = Work(
        1 + repeats,
        trains=True,
        device=device,
        peer_batch=peer_batch,
        micro_batch_tokens=micro_batch_tokens,
    )
    ours, theirs = side_by_side(work, warm_ups=1)  # in which we load the trainer's model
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
