"""Faults that are planted in a command's process, to show that the harness notices them."""

from rollmill.pipeline.curriculum.ladder import Ladder
from rollmill.pipeline.stages.spending import Meter
from rollmill.pipeline.store import journal, writer


def journals_rarely():
    writer._FLUSH_INTERVAL_S = 60


def forgets_the_ladder():
    Ladder.restore = lambda *_: None


def forgets_what_was_spent():
    Meter._note = lambda _: None


def seals_again_under_a_new_number():
    recover = writer.RunWriter._recover

    def renumbered(self):
        folder = self._folder.journal
        for number in journal.segment_numbers(folder):
            journal.segment_path(folder, number).rename(journal.segment_path(folder, number + 100))
        recover(self)

    writer.RunWriter._recover = renumbered
