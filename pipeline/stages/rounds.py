"""What `rollmill run` does in each round, and what its stages gained. The flow sequences it."""

import logging
from dataclasses import dataclass

import polars as pl

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.requirements import require_torch
from rollmill.pipeline.stages import evaluate, generate, train
from rollmill.pipeline.stages.demonstrate import demonstrate
from rollmill.pipeline.stages.evaluation_results import Evaluated, paired_gain, stored_evaluation
from rollmill.pipeline.stages.evaluation_set import EvaluationSet
from rollmill.pipeline.stages.generate import Generated
from rollmill.pipeline.stages.train import Trained
from rollmill.pipeline.stages.workspace import Workspace
from rollmill.pipeline.store.frames import scan
from rollmill.pipeline.store.policies import saved_policies

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Milestone:
    """An evaluated policy, and its gain over the one evaluated before."""

    stage: str
    result: Evaluated
    gain: tuple[float, float | None] | None


class Rounds:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._recipe = workspace, workspace.recipe
        require_torch("Training")
        if self._recipe.policy.engine == "openai":
            raise InputError(
                "`rollmill run` loads each new policy into its engine, which an openai endpoint "
                "cannot do. Use vllm or embedded; or `rollmill generate`, then `rollmill train`."
            )
        self._refuse_unfit_sampling("processed")
        self._held_out = EvaluationSet(self._recipe, workspace.env)
        self._first_sampled = int(self._recipe.warm_start.demonstrations > 0)
        self.count = self._first_sampled + self._recipe.rounds

    def unfinished(self) -> range:
        metrics = scan("metrics", self._workspace.folder.parts("metrics"))
        last = metrics.filter(stage="round").select(pl.col("round").max()).collect().item()
        return range(0 if last is None else last + 1, self.count)

    def is_warm_start(self, number: int) -> bool:
        return number < self._first_sampled

    def evaluates_after(self, number: int) -> bool:
        sampled_rounds = number + 1 - self._first_sampled
        return number == self.count - 1 or sampled_rounds % self._recipe.evaluation.every == 0

    def has_trained(self) -> bool:
        return self._workspace.policy().version > 0

    def demonstrate(self, number: int) -> int:
        return demonstrate(self._workspace, number)

    def generate(self, number: int) -> Generated:
        workspace = self._workspace
        if train.trained_in(workspace, number):  # its data is closed, whatever --groups is now
            return generate.summarise_round(workspace, number)
        self._refuse_unfit_sampling(workspace.ready_engine().logprobs_mode)
        return generate.generate(workspace, number, f"Round {number}, sampling")

    def train(self, number: int) -> Trained | None:
        settings, title = self._recipe.train, f"Round {number}, {self._recipe.train.algo}"
        if self.is_warm_start(number):
            own = self._recipe.warm_start.model_dump(exclude={"demonstrations"})
            settings, title = settings.model_copy(update={**own, "algo": "sft"}), "Warm start"
        files = self._workspace.folder.parts("rollouts", number)
        trained = train.train(self._workspace, number, files, settings, title)
        if trained is None:
            log.warning("Round %d has nothing to learn from, so the policy stays.", number)
        return trained

    def evaluate(self, number: int) -> Evaluated:
        result = evaluate.evaluate(self._workspace, self._held_out, number)
        log.info("Policy %d scores %.1f%%", result.version, 100 * result.overall.accuracy)
        return result

    def finish(self, number: int) -> None:
        workspace = self._workspace
        version = workspace.policy().version
        workspace.writer.commit(
            workspace.metrics("round", number, {"finished": 1}, version=version)
        )
        workspace.writer.seal()

    def milestones(self) -> list[Milestone]:
        workspace, held_out = self._workspace, self._held_out
        found: list[Milestone] = []
        rounds: list[int] = []
        for record in [{"version": 0}, *saved_policies(workspace.folder)]:
            rounds += [record["round"]] if record["version"] else []
            if result := stored_evaluation(workspace, held_out, record["version"]):
                gain = None
                if found:
                    before = found[-1].result.version
                    gain = paired_gain(workspace, held_out, before, result.version)
                found.append(Milestone(self._label(rounds, record.get("algo")), result, gain))
                rounds = []
        return found

    def _label(self, rounds: list[int], algo: object) -> str:
        if not rounds:
            return "start"
        if self.is_warm_start(rounds[-1]):
            return "warm start (SFT)"
        span = f"round {rounds[0]}" if len(rounds) == 1 else f"rounds {rounds[0]}-{rounds[-1]}"
        return f"{span} ({str(algo).upper()})"

    def _refuse_unfit_sampling(self, logprobs_mode: str | None) -> None:
        """Before a round is paid for, rather than when the trainer meets its rows."""
        settings = self._recipe.train
        cause = generate.unfit_for_grpo(self._recipe.sampling, logprobs_mode)
        if cause and settings.algo == "grpo" and not settings.assume_on_policy:
            raise InputError(
                f"GRPO could not learn from this run's rows, as {cause}. Change that, or accept "
                "the bias with --set train.assume_on_policy=true."
            )
