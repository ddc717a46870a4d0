"""When a model's answers count as collapsed into one."""

ENOUGH_TASKS = 8
_COLLAPSED_SHARE = 0.9
_ABOVE_GOLD_SHARE = 0.2


def has_collapsed(tasks: int, share: float, gold_share: float) -> bool:
    """The shares are those of the commonest given answer, and of the commonest right one."""
    return tasks >= ENOUGH_TASKS and share >= max(_COLLAPSED_SHARE, gold_share + _ABOVE_GOLD_SHARE)
