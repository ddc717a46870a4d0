"""Letter counting in which no group's scores are all equal.

rollmill does not train on such a group and TRL does, so their work would differ.
"""

from dataclasses import replace

from rollmill.pipeline.envs.letter_counting import LetterCounting


def untied(score: float, place: int) -> float:
    return 0.9 * score + 0.1 * (place % 2)


class MixedLetters(LetterCounting):
    score_kind = "graded"

    async def score_group(self, task, replies, judge_client):
        verdicts = await super().score_group(task, replies, judge_client)
        return [replace(own, score=untied(own.score, i)) for i, own in enumerate(verdicts)]
