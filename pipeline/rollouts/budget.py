"""Counts what a run spends, over all its starts, and lets no request begin beyond a budget.

The totals ride in the journal with the answers that they paid for, and go into `metrics` every
minute and at the end.
"""

import asyncio
import dataclasses
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass

import duckdb

from rollmill.pipeline.engines.base import (
    Engine,
    Sample,
    SampledSegment,
    SampleRequest,
    tokens_used,
)
from rollmill.pipeline.errors import InputError, StoppedShortError
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.recipe.schema import BudgetSettings
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.journal import read_frames, segment_numbers, segment_path
from rollmill.pipeline.store.views import connect
from rollmill.pipeline.store.writer import RunWriter
from rollmill.schemas.records import Metric

_NOTE = "spent"
_NOTE_EVERY_S, _RECORD_EVERY_S = 1, 60
# Each wave spends only a part of what it reserves, so ever smaller ones would never use it all.
_LEAST_ROOM_FOR_A_WAVE = 0.1
_RECORDED = (
    "SELECT name, max(value) FROM metrics WHERE stage = 'spending' AND run_id = ? GROUP BY name"
)
_IN_ROWS = """
WITH answers AS (FROM rollouts UNION ALL BY NAME FROM evals), requests AS (
    SELECT if(max(turns) > 1, sum(prompt_tokens), max(prompt_tokens)) AS prompt,
           sum(completion_tokens) AS reply, sum(cost_usd) AS dollars
    FROM answers WHERE source = 'sampled' AND parent_rollout_id IS NULL GROUP BY group_id
    UNION ALL SELECT prompt_tokens, completion_tokens, cost_usd FROM judgements
)
SELECT coalesce(sum(prompt), 0) + coalesce(sum(reply), 0), coalesce(sum(dollars), 0) FROM requests
"""


class BudgetSpentError(StoppedShortError):
    pass


@dataclass
class Usage:
    tokens: float = 0
    dollars: float = 0.0
    hours: float = 0.0


def refuse_unpriced(budget: BudgetSettings, engines: Mapping[str, EngineSettings]) -> None:
    """A budget in dollars that nothing counts against would never stop the run."""
    for role, own in engines.items():
        is_rented = budget.dollars_per_hour and not own.traits.is_api
        if budget.dollars and own.price is None and not is_rented:
            by_hour = "" if own.traits.is_api else ", or budget.dollars_per_hour"
            raise InputError(
                f"A budget in dollars needs the {role}'s price for a million tokens, such as "
                f"--set '{role}.price={{input: 0.4, output: 1.6}}'{by_hour}. A price may be 0."
            )


class Budget(ABC):
    """Every request goes through one. A worker's passes its charges on to the run's tracker."""

    def __init__(self, budget: BudgetSettings) -> None:
        self._budget = budget
        self._in_flight = 0
        self._idle = asyncio.Event()

    @abstractmethod
    def charge(self, tokens: int, dollars: float) -> None: ...

    @abstractmethod
    def check(self) -> None:
        """Raises BudgetSpentError."""

    async def sample(self, engine: Engine, request: SampleRequest) -> list[Sample]:
        """A refusal waits for the requests in flight, so that it cancels none that is paid for."""
        if (batched := await engine.sample_in_batch(request)) is not None:
            return batched  # its batch was reserved and charged as a whole

        def price_discarded() -> None:
            while request.discarded:
                self._price(engine.settings, request, request.discarded.pop())

        def check_again() -> None:
            price_discarded()  # or an outage's paid tries would count only at its end
            self.check()

        # By sample, the tokens that are charged for. The prompt is, with the first of them.
        paid = {index: segments[-1].end for index, segments in request.begun.items()}
        if pass_on := request.on_segment:

            def charge_segment(index: int, segment: SampledSegment) -> None:
                prompt = 0 if paid else segment.prompt_tokens
                self._charge_tokens(engine.settings, prompt, len(segment.token_ids))
                paid[index] = segment.end
                pass_on(index, segment)

            request = dataclasses.replace(request, on_segment=charge_segment)

        self._in_flight += 1
        self._idle.clear()
        try:
            if self._is_limited:
                self.check()
                request = dataclasses.replace(request, before_sending=check_again)
            samples = await engine.sample(request)
            self._price(engine.settings, request, samples, paid)
            return samples
        except BudgetSpentError as error:
            refusal = error
        finally:
            price_discarded()
            self._in_flight -= 1
            if not self._in_flight:
                self._idle.set()
        await self._idle.wait()
        raise refusal

    @property
    def _is_limited(self) -> bool:
        return bool(self._budget.tokens or self._budget.dollars or self._budget.hours)

    def _price(
        self,
        settings: EngineSettings,
        request: SampleRequest,
        samples: list[Sample],
        paid: Mapping[int, int] | None = None,
    ) -> None:
        prompt, replies = tokens_used(request, samples)
        if price := settings.price:
            for sample in samples:
                sample.cost_usd = price.of(prompt / len(samples), tokens_used(request, [sample])[1])
        if paid:
            prompt, replies = 0, max(0, replies - sum(paid.values()))
        self._charge_tokens(settings, prompt, replies)

    def _charge_tokens(self, settings: EngineSettings, prompt: int, replies: int) -> None:
        self.charge(prompt + replies, settings.price.of(prompt, replies) if settings.price else 0.0)


class BudgetTracker(Budget):
    def __init__(
        self, budget: BudgetSettings, folder: RunFolder, writer: RunWriter, run_id: str
    ) -> None:
        super().__init__(budget)
        self._writer, self._run_id = writer, run_id
        noted = writer.take_resumed(_NOTE)
        self._last_batch = noted and noted.get("batch")
        noted = noted and {name: value for name, value in noted.items() if name != "batch"}
        self._reserved = Usage()
        self._before = Usage(**noted) if noted else _recorded(folder, run_id)
        self._started, self._tokens, self._dollars = time.monotonic(), 0, 0.0
        # A start that finds nothing to do, or fails before any work, leaves the folder alone.
        self.has_worked = noted is not None
        self._closing, self._noting = threading.Event(), threading.RLock()
        self._clock = threading.Thread(target=self._note_regularly, name="budget", daemon=True)
        self._clock.start()

    def spent(self) -> Usage:
        hours, before = (time.monotonic() - self._started) / 3600, self._before
        dollars = self._dollars + hours * self._budget.dollars_per_hour
        return Usage(before.tokens + self._tokens, before.dollars + dollars, before.hours + hours)

    def charge(self, tokens: int, dollars: float) -> None:
        self._tokens += tokens
        self._dollars += dollars
        self.has_worked = True
        self._note()

    def charge_batch(self, name: str, tokens: int, dollars: float) -> None:
        """Once, though a kill makes its caller come again. It is on disk when this returns."""
        if name != self._last_batch:
            with self._noting:
                self._last_batch = name
                self.charge(tokens, dollars)
        self._writer.flush()

    def reserve(self, tokens: float, dollars: float) -> None:
        """The most that all batches under way can cost. No other request may use it."""
        self._reserved = Usage(tokens, dollars)

    def room_for_wave(
        self, tokens: float, dollars: float, *, whole: bool = False
    ) -> tuple[float, float]:
        """The tokens and dollars that are free. Raises if too few are, for a wave of this size."""
        spent, room = self.spent(), []
        for unit, needed in (("tokens", tokens), ("dollars", dollars)):
            most, used = getattr(self._budget, unit) or math.inf, getattr(spent, unit)
            room.append(left := most - used - getattr(self._reserved, unit))
            if needed > left and (whole or left < _LEAST_ROOM_FOR_A_WAVE * most):
                shown = _format_of(unit, most)
                raise BudgetSpentError(
                    f"The budget of {most:{shown}} {unit} has too little left for another batch "
                    f"({used:{shown}} spent), which reserves `max_tokens` for each reply. The same "
                    f"--out with a higher --budget-{unit} goes on."
                )
        return room[0], room[1]

    def check(self, *units: str) -> None:
        spent = self.spent()
        for unit in units or ("tokens", "dollars", "hours"):
            used = getattr(spent, unit) + (reserved := getattr(self._reserved, unit))
            if (most := getattr(self._budget, unit)) and used >= most:
                shown, state = _format_of(unit, most), "spent" + " or reserved" * bool(reserved)
                raise BudgetSpentError(
                    f"The budget of {most:{shown}} {unit} is {state} ({used:{shown}}). The same "
                    f"--out with a higher --budget-{unit} goes on."
                )

    def check_time(self) -> None:
        """For work that costs no tokens."""
        self.check("hours", *["dollars"] * bool(self._budget.dollars_per_hour))

    def count_time(self) -> None:
        """Once such work has got somewhere."""
        self.has_worked = True

    def close(self) -> None:
        self._closing.set()
        self._clock.join()
        if self.has_worked:
            self._writer.commit(self._metrics(), release=[_NOTE], unless_failed=True)

    def _note(self) -> None:
        with self._noting:
            batch = {"batch": self._last_batch} if self._last_batch else {}
            self._writer.hold(_NOTE, vars(self.spent()) | batch)

    def _metrics(self) -> list[Metric]:
        return [
            Metric(run_id=self._run_id, stage="spending", round=0, name=name, value=value)
            for name, value in asdict(self.spent()).items()
        ]

    def _note_regularly(self) -> None:
        recorded_at = time.monotonic()
        while not self._closing.wait(_NOTE_EVERY_S):
            if self.has_worked:
                self._note()
                if time.monotonic() - recorded_at >= _RECORD_EVERY_S:
                    self._writer.commit(self._metrics(), unless_failed=True)
                    recorded_at = time.monotonic()


def _format_of(unit: str, most: float) -> str:
    return ",.0f" if unit == "tokens" else ",.4g" if most < 1000 else ",.2f"


def spent_so_far(folder: RunFolder, run_id: str, database: duckdb.DuckDBPyConnection) -> Usage:
    """Without opening the run, which may be at work or have been killed."""
    noted = None
    for number in segment_numbers(folder.journal):
        with suppress(FileNotFoundError):
            for frame in read_frames(segment_path(folder.journal, number)):
                noted = frame.held.get(_NOTE, noted)
    if noted is None:
        return _in_tables(database, run_id)
    return Usage(noted["tokens"], noted["dollars"], noted["hours"])


def _recorded(folder: RunFolder, run_id: str) -> Usage:
    if not folder.manifest_file.exists():
        return Usage()
    with connect(folder) as database:
        return _in_tables(database, run_id)


def _in_tables(database: duckdb.DuckDBPyConnection, run_id: str) -> Usage:
    """Where a repair has lost the totals, the rows' own usage still counts."""
    if recorded := database.execute(_RECORDED, [run_id]).fetchall():
        return Usage(**dict(recorded))
    return Usage(*database.execute(_IN_ROWS).fetchall()[0])
