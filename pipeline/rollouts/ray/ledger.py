"""The driver's record of what the workers have paid for."""

from collections.abc import Sequence
from typing import Any

from rollmill.pipeline.rollouts.budget import BudgetSpentError, BudgetTracker
from rollmill.pipeline.rollouts.group import Group
from rollmill.pipeline.rollouts.judge_client import Replies
from rollmill.pipeline.scoring.verdict import Reply
from rollmill.pipeline.store.writer import RunWriter
from rollmill.schemas.records import Judgement, Record


class Ledger:
    """All goes to the journal. What an unfinished group has is kept, in case its worker dies."""

    def __init__(self, writer: RunWriter, meter: BudgetTracker, replies: Replies) -> None:
        self._writer, self._meter, self.replies = writer, meter, replies
        self._notes: dict[str, Any] = {}
        self.charge = meter.charge

    def hold(self, key: str, note: object) -> None:
        self._notes[key] = note
        self._writer.hold(key, note)

    def commit(self, records: Sequence[Record]) -> None:
        self._writer.commit(records)
        for record in records:
            if isinstance(record, Judgement) and record.reply is not None:
                reply = Reply(record.reply, record.cut_off)
                self.replies.setdefault(record.group_id, {})[record.judgement_id] = reply

    def note_of(self, key: str) -> Any:
        if resumed := self._writer.take_resumed(key):
            self._notes.setdefault(key, resumed)
        return self._notes.get(key)

    def forget(self, group: Group) -> None:
        self.replies.pop(group.rows[0].group_id, None)
        for key in group.held:
            self._notes.pop(key, None)

    def refusal(self) -> str | None:
        try:
            self._meter.check()
        except BudgetSpentError as error:
            return str(error)
        return None
