"""The embedded engine on 8 groups of 8 with short replies, scored and stored."""

from collections.abc import Iterator

from speed.model_turns import side_by_side
from speed.model_work import Work
from speed.rows import Row


def measure(repeats: int, device: str = "cpu") -> Iterator[Row]:
    work = Work(repeats, trains=False, device=device, peer_batch=64)
    ours, theirs = side_by_side(work)
    yield Row(
        "Embedded sampling, short replies",
        work.rollouts / ours["seconds"],
        "rollouts/s",
        "transformers.generate",
        work.rollouts / theirs["seconds"],
        target=8,
        note=f"SmolLM2-135M on {device}",
    )
