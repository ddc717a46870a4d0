"""Kills a scenario's command again and again, resumes it, and checks the folder each time."""

import itertools
import random
import shutil
import signal
import time
from collections import Counter

from support.kills.checks import FolderChecker, require
from support.kills.steps import STEPS

AT_RANDOM, WHILE_STARTING = "at a random moment", "while it starts"
_START_S = 0.5


class NeverReachedError(AssertionError):
    pass


class Campaign:
    """When a run ends before its kill, it is checked, and the kill goes to a new one."""

    def __init__(self, scenario, launcher, seed, patches=()):
        self._scenario, self._launcher, self._log = scenario, launcher, scenario.log
        self._rng, self._patches = random.Random(seed), (*scenario.patches, *patches)
        self._names = (f"{type(scenario).__name__}-{seed}-{n}" for n in itertools.count())
        self.counted, self.kills, self.lost_ages = Counter(), Counter(), []
        self._new_folder()

    def plan(self, count):
        """Each named step before any comes twice, and a third of the kills at random moments."""
        steps = list(self._scenario.steps)
        self._rng.shuffle(steps)
        named = max(count * 2 // 3, min(count, len(steps))) if steps else 0
        kills = list(itertools.islice(itertools.cycle(steps), named))
        moments = itertools.cycle([AT_RANDOM] * 3 + [WHILE_STARTING])
        kills += itertools.islice(moments, count - named)
        self._rng.shuffle(kills)
        return kills

    def kill(self, where, wait_s=None):
        if self._is_killed(where, wait_s):
            return
        if where in STEPS and STEPS[where].follows:
            self.kill(STEPS[where].follows)
        if not self._is_killed(where, 0.1):
            raise NeverReachedError(f"a whole run never got to this step: {where}")

    def fill_disk(self, where, nth=1):
        """Returns the output of the command, and of a resume before any room is freed."""
        outputs = []
        for step in (where, None):
            self._start(step=step, nth=nth, fills_disk=True)
            attempt = self._launcher.wait()
            if not attempt.reached_at:
                raise NeverReachedError(f"it never got to this step: {where}\n{attempt.output}")
            require(
                attempt.code in (1, 2), f"exit {attempt.code} on a full disk:\n{attempt.output}"
            )
            self._after(attempt, attempt.reached_at)
            outputs.append(attempt.output)
        self._launcher.free_disk()
        return outputs

    def finish(self):
        self._start()
        self._after(self._launcher.wait(), None)

    def _is_killed(self, where, wait_s):
        if where in STEPS:
            nth = self._rng.randint(1, STEPS[where].latest)
            self._start(step=where, nth=nth, share=self._rng.uniform(0, 0.95))
            attempt = self._launcher.wait()
            killed_at = attempt.reached_at
        else:
            longest_s = self._scenario.longest_wait_s if where == AT_RANDOM else _START_S
            drawn_s, asked = self._rng.uniform(0, longest_s), self._log.requests
            self._start()
            if where == AT_RANDOM and self._scenario.samples:
                self._wait_until(lambda: self._log.requests > asked)
            deadline = time.monotonic() + (wait_s or drawn_s)
            self._wait_until(lambda: time.monotonic() > deadline)
            killed_at = time.monotonic()
            self._launcher.kill()
            attempt = self._launcher.wait()
        is_killed = bool(killed_at) and attempt.code == -signal.SIGKILL
        self.kills[where] += is_killed
        self._after(attempt, killed_at if is_killed else None)
        return is_killed

    def _wait_until(self, condition):
        while not (condition() or self._launcher.has_ended):
            time.sleep(0.005)

    def _start(self, **request):
        self._log.attempt += 1
        command = [*self._scenario.command, "--out", self._launcher.disk / self._run.name]
        self._launcher.start(command, self._patches, **request)

    def _after(self, attempt, stopped_at):
        require(not attempt.survivors, f"processes outlived their run: {attempt.survivors}")
        require(stopped_at or attempt.code == 0, f"exit {attempt.code}:\n{attempt.output}")
        require("Traceback" not in attempt.output, f"a traceback:\n{attempt.output}")
        self._checker.check(finished=not stopped_at)
        if stopped_at:
            self._log.stopped_at[self._log.attempt] = stopped_at
            return
        counted, ages = self._scenario.check(self._run)
        self.counted.update(counted, runs=1)
        self.lost_ages += ages
        shutil.rmtree(self._run)
        self._new_folder()

    def _new_folder(self):
        self._run = self._launcher.disk_from_outside / next(self._names)
        self._checker = FolderChecker(self._run)
        self._log.reset()
