"""Records in `metrics` how each device spends its time, for the queries `time` and `advice`.

A thread looks 20 times a second, and gives the time since its last look to what it finds. Each
record holds the seconds since the record before, so the starts of a run add up.
"""

import json
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from rollmill.pipeline.engines.base import EngineLoad
from rollmill.pipeline.recipe.engine import ROLES
from rollmill.pipeline.recipe.files import Tree
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.rollouts.activity import TICK_S, ActivitySnapshot, DeviceUse
from rollmill.pipeline.run.context import RunContext
from rollmill.schemas.records import Metric

_NEARLY_IDLE = 4  # a sampler with a quarter of the replies that it has taken, or fewer
# A kill loses a tenth of the time since the start, within these bounds.
_LEAST_INTERVAL_S, _MOST_INTERVAL_S, _INTERVALS = 2, 60, 10
_OWN_WORK = ("scoring", "environment")


class TimeSheet:
    """Seconds by device and state. A state is `sampling`, `training`, `loading` or `waiting`, and
    may be followed by a slash and what held the device up."""

    def __init__(self) -> None:
        self.seconds: dict[tuple[str, str], float] = defaultdict(float)
        self.elapsed_s = 0.0
        self._has_begun: set[str] = set()
        self._most_replies: dict[str, int] = {}
        self._was_evaluating = False

    def add(
        self, seconds: float, snapshots: Sequence[ActivitySnapshot], *, waits_for_disk: bool
    ) -> None:
        """`snapshots` are this process's, and then each worker's."""
        doing, replies = Counter[str](), Counter[str]()
        for snapshot in snapshots:
            doing.update(snapshot.doing)
            replies.update({role: load.replies for role, load in snapshot.loads.items()})
        if self._was_evaluating != bool(doing["evaluation"]):  # its requests are of another size
            self._was_evaluating = not self._was_evaluating
            self._most_replies = dict.fromkeys(self._most_replies, 0)
        cause = _cause(snapshots, doing, replies, waits_for_disk)
        for snapshot in snapshots:
            load = snapshot.loads.get("policy", EngineLoad())
            for name, use in snapshot.devices.items():
                device = f"{name}: {', '.join(use.roles)}"
                if snapshot is snapshots[0] and device not in self._most_replies:
                    self.seconds[device, "waiting/start"] += self.elapsed_s
                states = self._states(device, use, cause, load)
                for state in states:
                    self.seconds[device, state] += seconds / len(states)
        self.elapsed_s += seconds

    def _states(self, device: str, use: DeviceUse, cause: str, load: EngineLoad) -> list[str]:
        """Two where it samples and trains at once."""
        # While replies queue, it has all that it can take, however few that is.
        most = 0 if load.queued else self._most_replies.get(device, 0)
        self._most_replies[device] = most = max(most, use.replies + load.held)
        if cause == "sampling" and "policy" in use.roles and not load.queued:
            cause = "last_replies"
        states = ["training"] * use.is_training
        if use.replies:
            is_nearly_idle = "policy" in use.roles and use.replies * _NEARLY_IDLE <= most
            is_held_up = is_nearly_idle or cause == "evaluation"
            states.append(f"sampling/{cause}" if is_held_up else "sampling")
        if states:
            self._has_begun.add(device)
            return states
        if use.is_loading:
            return ["loading" if device in self._has_begun else "loading/start"]
        is_starting = not self._has_begun and cause in ("loading", "evaluation", "other")
        return ["waiting/start" if is_starting else f"waiting/{cause}"]


def _cause(
    snapshots: Sequence[ActivitySnapshot],
    doing: Counter[str],
    replies: Counter[str],
    waits_for_disk: bool,
) -> str:
    """What the run as a whole is waiting for."""
    if waits_for_disk:
        return "disk"
    if doing["evaluation"]:
        return "evaluation"
    asked = replies.pop("policy", 0)
    # What waits for a judge or a simulated user counts as scoring or as the environment too.
    if max(replies.total(), sum(doing[work] for work in _OWN_WORK)) > asked:
        if replies.total():
            return replies.most_common(1)[0][0]
        return max(_OWN_WORK, key=doing.__getitem__)
    if asked:
        loads = [own.loads["policy"] for own in snapshots if "policy" in own.loads]
        return "rate_limit" if any(load.held for load in loads) else "sampling"
    if doing["training"]:
        return "training"
    return "loading" if any(work.startswith("loading") for work in +doing) else "other"


class TimeTracker:
    """It stores nothing for a start that does no work."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._sheet = TimeSheet()
        self._counts: dict[str, Mapping[str, float]] = {}
        self._recorded_counts: dict[str, float] = {}
        settings = self._metric("settings", "start", text=json.dumps(_advised_on(context.recipe)))
        self._unrecorded = [settings]
        self._looked_at = time.monotonic()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._look_regularly, name="time", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._look()
        self._record()

    def _look_regularly(self) -> None:
        due_s: float = _LEAST_INTERVAL_S
        while not self._closing.wait(TICK_S):
            self._look()
            if (elapsed_s := self._sheet.elapsed_s) >= due_s:
                self._record()
                interval_s = max(_LEAST_INTERVAL_S, elapsed_s / _INTERVALS)
                due_s = elapsed_s + min(interval_s, _MOST_INTERVAL_S)

    def _look(self) -> None:
        context, workers = self._context, self._context.remote_executor
        snapshots = [context.activity.snapshot(), *(workers.snapshots() if workers else ())]
        before, self._looked_at = self._looked_at, time.monotonic()
        self._counts |= {own.process: own.counts for own in snapshots}
        self._sheet.add(
            self._looked_at - before, snapshots, waits_for_disk=context.writer.is_behind
        )

    def _record(self) -> None:
        if not (self._sheet.seconds and self._context.budget.has_worked):
            return
        metrics, self._unrecorded = self._unrecorded, []
        for (device, state), seconds in self._sheet.seconds.items():
            metrics.append(self._metric("time", state, seconds, device))
        self._sheet.seconds.clear()
        totals: dict[str, float] = defaultdict(float)
        for counts in self._counts.values():
            for name, count in counts.items():
                totals[name] += count
        for name, total in totals.items():
            if total != self._recorded_counts.get(name):  # a 0 too, which says that it is counted
                metrics.append(
                    self._metric("engine", name, total - self._recorded_counts.get(name, 0))
                )
        self._recorded_counts = totals
        self._context.writer.commit(metrics, unless_failed=True)

    def _metric(
        self, stage: str, name: str, value: float | None = None, text: str | None = None
    ) -> Metric:
        run_id = self._context.run_id
        return Metric(run_id=run_id, stage=stage, round=0, name=name, value=value, text=text)


def _advised_on(recipe: Recipe) -> Tree:
    """The query `advice` reads these, and goes by the time since one of them last changed."""
    limits = ("tokens_per_minute", "requests_per_minute")
    capacity = {"engine", "concurrency", *limits}
    limit = next((f"policy.{own}" for own in limits if getattr(recipe.policy, own)), None)
    engines = {role: own for role in ROLES if (own := getattr(recipe, role))}
    return {
        "max_staleness": recipe.max_staleness,
        "groups": recipe.groups,
        "keep": recipe.keep,
        "evaluation.every": recipe.evaluation.every,
        "sampling.max_tokens": recipe.sampling.max_tokens,
        "sampling.group_size": recipe.sampling.group_size,
        "screen.enabled": recipe.screen.enabled,
        "curriculum.level": recipe.curriculum.level,
        "train.devices": recipe.train.process_count,
        "ray.workers": recipe.ray and (recipe.ray.workers or "all"),
        "rate_limit": limit,
    } | {
        role: own.model_dump(include=capacity) | {"servers": len(own.base_url or own.server.gpus)}
        for role, own in engines.items()
    }
