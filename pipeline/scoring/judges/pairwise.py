"""A judge that says which of two answers better meets a written preference."""

import math
import re
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from statistics import fmean

from rollmill.pipeline.scoring.judges.choices import read_choices
from rollmill.pipeline.scoring.judges.client import (
    JudgeClient,
    JudgeRequest,
    NoAnswerError,
    answer_or_failure,
    gather_or_cancel,
)
from rollmill.pipeline.scoring.judges.prompts import (
    DELIMITER_RULE,
    QUOTATION_RULE,
    delimited,
    format_error_of,
    judged_text,
    quoted,
    request_text,
)
from rollmill.pipeline.scoring.judges.verdict_parser import VerdictParser
from rollmill.pipeline.scoring.verdict import Reply, Verdict
from rollmill.schemas.records import Message

_LETTER = re.compile(r"(?:answer|response)?([AB])\.?", re.IGNORECASE)
_PROMPT = (
    "Compare two answers to a request. {preference}\n{rule}\n\n{material}\n\n"
    "Which answer is better? Order and length do not count. "
    "Reason briefly, then end with \\boxed{{A}} or \\boxed{{B}}."
)
_CHOICE_PROMPT = (
    "Compare two answers. {preference} {rule} Reply with one letter.\n\n{material}\n\n"
    "Which is better, A or B?"
)
_LEAD_IN = "The better one is Answer"
_TIE = 0.01  # a chance of 49.5% to 50.5%


@dataclass(frozen=True)
class PairwiseResult:
    outcome: float | None
    """Up to +1 if `first` won, down to -1 if it lost, 0 for a tie. None if any vote is missing.
    From probabilities, it is the chance that `first` is better less the chance that it is worse."""
    forward: tuple[int, ...] = ()
    """The votes with `first` shown as A: +1 for `first`, -1 for `second`. Empty if unjudged."""
    backward: tuple[int, ...] = ()
    """The votes with `first` shown as B, with the same signs."""
    status: str = "ok"
    error: str | None = None


@dataclass(frozen=True)
class PairwiseJudge:
    preference: str
    votes: int = 1
    """In each of the two orders."""
    opponents: int | None = None
    """How many others of its group each answer meets. None: all."""
    cut_off_loses: bool = True

    async def compare(
        self,
        prompt: list[Message],
        first: Reply,
        second: Reply,
        judge_client: JudgeClient,
        about: tuple[int, int] = (0, 1),
    ) -> PairwiseResult:
        one, other = self._entry(prompt, first), self._entry(prompt, second)
        if one is None or other is None or one == other:
            return PairwiseResult((one is not None) - (other is not None))
        request = request_text(prompt)
        if judge_client.reads_probabilities:
            return await self._by_probabilities(request, one, other, judge_client, about)
        reader = VerdictParser(_LETTER, [request, one, other])
        orders = [
            (self._prompt(request, one, other), about),
            (self._prompt(request, other, one), about[::-1]),
        ]
        letters = await gather_or_cancel(
            answer_or_failure(
                judge_client, JudgeRequest("judge", "pairwise", asked, shown, vote), reader.verdict
            )
            for asked, shown in orders
            for vote in range(self.votes)
        )
        forward = _signed(letters[: self.votes], first_is="A")
        backward = _signed(letters[self.votes :], first_is="B")
        # One order alone would count the judge's liking for a position as a verdict.
        for letter in letters:
            if isinstance(letter, NoAnswerError):
                return PairwiseResult(None, forward, backward, letter.status, str(letter))
        lead = sum(forward + backward)
        return PairwiseResult(sign_of(lead), forward, backward)

    async def score_group(
        self, prompt: list[Message], replies: list[Reply], judge_client: JudgeClient
    ) -> list[Verdict]:
        """Each reply's mean outcome, or an error if any of its comparisons failed."""
        # Copies of an answer share the comparisons of the first of them.
        entries = [self._entry(prompt, reply) for reply in replies]
        original = [entries.index(entry) for entry in entries]
        meetings = {
            (one, other): (min(original[one], original[other]), max(original[one], original[other]))
            for one, other in self.pairings(len(replies))
        }
        pairs = sorted(set(meetings.values()))
        results = await gather_or_cancel(
            self.compare(prompt, replies[pair[0]], replies[pair[1]], judge_client, pair)
            for pair in pairs
        )
        comparisons = dict(zip(pairs, results, strict=True))
        outcomes: list[list[float]] = [[] for _ in replies]
        failures: dict[int, Verdict] = {}
        for meeting, pair in meetings.items():
            comparison = comparisons[pair]
            for place in meeting:
                if comparison.outcome is None:
                    failures[place] = Verdict.failed(comparison.status, str(comparison.error))
                else:
                    sign = 1 if original[place] == pair[0] else -1
                    outcomes[place].append(sign * comparison.outcome)
        return [
            failures.get(place) or self._verdict(reply, outcomes[place])
            for place, reply in enumerate(replies)
        ]

    def pairings(self, size: int) -> list[tuple[int, int]]:
        """Neighbours on a ring. If `size` and `opponents` are both odd, one meets one more."""
        if self.opponents is None or self.opponents >= size - 1:
            return list(combinations(range(size), 2))
        steps = range(1, self.opponents // 2 + 1)
        pairs = [(place, (place + step) % size) for step in steps for place in range(size)]
        if self.opponents % 2:
            pairs += [(place, place + size // 2) for place in range((size + 1) // 2)]
        return pairs

    def questions_a_group(self, size: int) -> int:
        """The most that a group costs, before any question is asked again."""
        return 2 * self.votes * len(self.pairings(size))

    async def _by_probabilities(
        self, request: str, one: str, other: str, judge_client: JudgeClient, about: tuple[int, int]
    ) -> PairwiseResult:
        """A liking for one position adds the same to the log-odds in both orders, and cancels."""

        def question(a: str, b: str, shown: tuple[int, int]) -> JudgeRequest:
            material = quoted({"request": request, "answer A": a, "answer B": b})
            text = _CHOICE_PROMPT.format(
                preference=self.preference, rule=QUOTATION_RULE, material=material
            )
            prompt = [{"role": "user", "content": text}]
            return JudgeRequest("judge", "pairwise", prompt, shown, lead_in=_LEAD_IN)

        results = await gather_or_cancel(
            answer_or_failure(judge_client, asked, partial(read_choices, "AB"))
            for asked in (question(one, other, about), question(other, one, about[::-1]))
        )
        for_a = []
        for shares in results:
            if isinstance(shares, NoAnswerError):
                return PairwiseResult(None, status=shares.status, error=str(shares))
            for_a.append(math.log(shares["A"] / shares["B"]))
        forward, backward = for_a[0], -for_a[1]
        lead = math.tanh(fmean([forward, backward]) / 2)
        outcome = round(lead, 4) if abs(lead) >= _TIE else 0.0
        return PairwiseResult(outcome, (sign_of(forward),), (sign_of(backward),))

    def _entry(self, prompt: list[Message], reply: Reply) -> str | None:
        return None if format_error_of(reply, self.cut_off_loses) else judged_text(prompt, reply)

    def _prompt(self, request: str, a: str, b: str) -> list[Message]:
        material = delimited({"request": request, "answer A": a, "answer B": b}, _LETTER)
        text = _PROMPT.format(preference=self.preference, rule=DELIMITER_RULE, material=material)
        return [{"role": "user", "content": text}]

    def _verdict(self, reply: Reply, outcomes: list[float]) -> Verdict:
        if not outcomes:
            return Verdict.failed("no_opponent", "its group has no other answer to compare it with")
        return Verdict(fmean(outcomes), format_error=format_error_of(reply, self.cut_off_loses))


def sign_of(lead: float) -> int:
    return (lead > 0) - (lead < 0)


def _signed(letters: list[str | NoAnswerError], first_is: str) -> tuple[int, ...]:
    return tuple(1 if letter == first_is else -1 for letter in letters if isinstance(letter, str))
