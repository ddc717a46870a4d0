"""Faults that are planted in a command's process, to show that the harness notices them."""

from rollmill.pipeline.curriculum.ladder import Ladder
from rollmill.pipeline.rollouts.budget import BudgetTracker
from rollmill.pipeline.store import journal, writer


def journals_rarely():
    writer._FLUSH_INTERVAL_S = 60


def resumes_at_another_level():
    # Two levels off, which no single move makes right. The start level is sometimes the true one.
    restore = Ladder.restore
    Ladder.restore = lambda self, level, _: restore(self, level + (2 if level < 3 else -2), [])


def forgets_what_was_spent():
    BudgetTracker._note = lambda _: None


def seals_again_under_a_new_number():
    recover = writer.RunWriter._recover

    def renumbered(self):
        folder = self._folder.journal
        for number in journal.segment_numbers(folder):
            journal.segment_path(folder, number).rename(journal.segment_path(folder, number + 100))
        recover(self)

    writer.RunWriter._recover = renumbered
