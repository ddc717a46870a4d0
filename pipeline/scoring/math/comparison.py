from collections.abc import Callable


def equivalent(gold: str, answer: str, algebra: Callable[[str, str], bool]) -> bool:
    return gold == answer or algebra(gold, answer)
