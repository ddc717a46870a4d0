"""The embedded engine with short replies, scored and stored."""

from collections.abc import Iterator

from speed.model_turns import side_by_side
from speed.model_work import Work
from speed.rows import Row


def measure(repeats: int, device: str = "cpu") -> Iterator[Row]:
    for groups in (8, 32):
        work = Work(
            repeats,
            trains=False,
            device=device,
            groups=groups,
            peer_batch=32 if device == "cpu" else 256,
        )
        ours, theirs = (work.rollouts / side["seconds"] for side in side_by_side(work))
        name = f"Embedded sampling, {groups} groups of 8, short replies"
        yield Row(name, ours, "rollouts/s", "`transformers.generate`", theirs, target=8)
