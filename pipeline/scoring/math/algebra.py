from math_verify import verify

from rollmill.pipeline.scoring.math.parsing import parse


def same_expression(gold: str, answer: str) -> bool:
    return bool(verify(parse(gold), parse(answer), timeout_seconds=None))
