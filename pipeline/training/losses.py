"""The losses of GRPO, distillation, DPO and SFT: the formulas, then their use on a micro-batch.

A name that ends in `_T` is a flat tensor of trained tokens, `_R` one of rollouts, and `_P` one of
pairs. No formula sees a token that the environment wrote.
"""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Literal, NamedTuple

import torch

from rollmill.pipeline.recipe.training import Loss, LossMean
from rollmill.pipeline.training.examples import Example, Unit
from rollmill.pipeline.training.job import StepMetrics, TrainingJob

# A teacher may all but rule a token out, and that one would then be the whole update.
_MAX_TOKEN_ADVANTAGE = 10.0

LogprobLookup = Callable[[str, Sequence[Example]], torch.Tensor | None]
"""Gives the `proximal` or `reference` log-probabilities of examples, if they were precomputed."""


class GrpoTerms(NamedTuple):
    loss_T: torch.Tensor
    clipped_T: torch.Tensor
    capped_T: torch.Tensor


def grpo_terms(
    logprobs_T: torch.Tensor,
    proximal_T: torch.Tensor,
    behaviour_T: torch.Tensor,
    advantages_T: torch.Tensor,
    *,
    clip_low: float,
    clip_high: float,
    weight_cap: float,
    loss: Loss | Literal["gspo-token"] = "ppo",
    reply_lengths: Sequence[int] = (),
) -> GrpoTerms:
    """The decoupled objective. With the behaviour policy as the proximal one, it is plain PPO's.

    The clip holds the policy near the proximal one (the trainer's at the start of the round), and
    the weight corrects for the behaviour policy (the sampler's) being another. GSPO needs
    `reply_lengths`: each token's ratio is the geometric mean of those of its reply.
    `gspo-token` has the same value, but a token's advantage moves that token alone.
    """
    log_ratio_T = logprobs_T - proximal_T
    if loss in ("gspo", "gspo-token"):
        replies = log_ratio_T.split(list(reply_lengths))
        log_ratio_T = torch.cat([reply.mean().expand_as(reply) for reply in replies])
    if loss == "gspo-token":
        log_ratio_T = log_ratio_T.detach() + (logprobs_T - logprobs_T.detach())
    ratio_T = log_ratio_T.exp()
    clamped_T = ratio_T.clamp(1 - clip_low, 1 + clip_high)
    if loss == "cispo":
        objective_T = clamped_T.detach() * advantages_T * logprobs_T
        clipped_T = clamped_T != ratio_T
    else:
        objective_T = torch.minimum(ratio_T * advantages_T, clamped_T * advantages_T)
        clipped_T = objective_T < ratio_T * advantages_T
    weight_T = (proximal_T - behaviour_T).exp()
    capped_T = weight_T > weight_cap
    # Zeroed before the product: an infinite weight times 0 would be NaN.
    return GrpoTerms(-weight_T.masked_fill(capped_T, 0) * objective_T, clipped_T, capped_T)


def distillation_advantages(logprobs_T: torch.Tensor, teacher_T: torch.Tensor) -> torch.Tensor:
    """With them, the policy gradient is that of KL(policy, teacher) at each position.

    The policy's present values stand for the sampler's. Those would go on pushing a token of a
    stale row, or of a round's later update, after it has reached the teacher's probability.
    """
    return (teacher_T - logprobs_T.detach()).clamp(-_MAX_TOKEN_ADVANTAGE, _MAX_TOKEN_ADVANTAGE)


def kl_terms(
    logprobs_T: torch.Tensor, proximal_T: torch.Tensor, reference_T: torch.Tensor
) -> torch.Tensor:
    """An estimate of KL(policy, reference) that is never negative.

    Without the ratio, its gradient would be that of the divergence the other way round.
    """
    log_ratio_T = reference_T - logprobs_T
    return (log_ratio_T.exp() - log_ratio_T - 1) * (logprobs_T - proximal_T).exp()


def token_weight(
    mean: LossMean, *, reply_tokens: int, tokens: int, replies: int, constant_length: int
) -> float:
    """The weight in the loss of each token of one reply.

    `tokens` and `replies` are those of the whole update, so any part of it can be summed alone.
    """
    divisors = {
        "token": tokens,
        "sequence": replies * reply_tokens,
        "constant": replies * constant_length,
    }
    return 1 / max(1, divisors[mean])


def dpo_terms(
    chosen_P: torch.Tensor, rejected_P: torch.Tensor, *, beta: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Loss and reward margin, from each reply's log-probability less the reference's."""
    margin_P = beta * (chosen_P - rejected_P)
    return -torch.nn.functional.logsigmoid(margin_P), margin_P


class UpdateLoss:
    """All means are over the whole update, so micro-batches and processes simply add up."""

    def __init__(
        self,
        job: TrainingJob,
        update: list[Unit],
        precomputed: LogprobLookup,
        *,
        is_first: bool = True,
    ) -> None:
        """Where no proximal values were precomputed, the first update has them from its own pass,
        and a later one from the sampler.
        """
        self._job, self._settings, self._precomputed = job, job.settings, precomputed
        self._options, self._is_first = job.settings.loss_options, is_first
        self._examples = [example for unit in update for example in unit]
        self._tokens = sum(example.trained_tokens for example in self._examples)
        self._fresh_tokens = sum(sum(e.trained(e.fresh)) for e in self._examples if e.fresh)
        self._has_gap = not any(example.is_reweighted for example in self._examples)

    def micro_batch(
        self, examples: list[Example], logprobs_T: torch.Tensor, entropy_T: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        """`loss`, and other metrics. For DPO, each chosen example precedes its rejected."""
        if self._settings.is_policy_gradient:
            metrics = self._policy_gradient(examples, logprobs_T)
        elif self._settings.algo == "dpo":
            metrics = self._dpo(examples, logprobs_T)
        else:
            metrics = {"loss": self._token_mean(-logprobs_T)}
        return metrics | {"entropy": self._token_mean(entropy_T)}

    def data_metrics(self) -> StepMetrics:
        examples, job = self._examples, self._job
        metrics = {
            "rollouts": len(examples),
            "tokens": self._tokens,
            "reply_tokens": fmean(e.trained_tokens + e.ignored_tokens for e in examples),
        }
        if rewards := [e.reward for e in examples if e.reward is not None]:
            metrics["reward"] = fmean(rewards)
        tokens = [own for example in examples for own in example.versions.items()]
        if tokens and job.oldest_version is not None:
            ages = [job.start.version - version for version, _ in tokens]
            metrics["staleness"] = fmean(ages, [count for _, count in tokens])
            metrics["highest_staleness"] = max(ages)
        return metrics

    def _policy_gradient(
        self, examples: list[Example], logprobs_T: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        settings, device = self._settings, logprobs_T.device

        def per_token(value_of: Callable[[Example], float]) -> torch.Tensor:
            counts = torch.tensor([example.trained_tokens for example in examples])
            values = torch.tensor([float(value_of(example)) for example in examples])
            return values.repeat_interleave(counts).to(device)

        stored = [value for e in examples if e.behaviour for value in e.trained(e.behaviour)]
        sampled_T, has_gap = logprobs_T.new_tensor(stored), self._has_gap
        if (precomputed_T := self._precomputed("proximal", examples)) is not None:
            proximal_T = precomputed_T.to(device)
        elif self._is_first:
            proximal_T = logprobs_T.detach()
        else:
            proximal_T, has_gap = sampled_T, False
        behaviour_T = sampled_T if stored else proximal_T
        anchor_T = proximal_T if settings.decoupled else behaviour_T
        advantages_T, metrics = per_token(lambda example: example.advantage), {}
        if distils := settings.algo == "distill":
            teacher_T = logprobs_T.new_tensor([v for e in examples for v in e.trained(e.teacher)])
            advantages_T *= settings.reward_weight
            advantages_T += distillation_advantages(logprobs_T, teacher_T)
            weight_T = (logprobs_T.detach() - behaviour_T).exp().clamp(max=settings.weight_cap)
            metrics["reverse_kl"] = self._token_mean(weight_T * (logprobs_T.detach() - teacher_T))
        loss_T, clipped_T, capped_T = grpo_terms(
            logprobs_T,
            anchor_T,
            behaviour_T,
            advantages_T,
            clip_low=self._options.clip_low,
            clip_high=self._options.clip_high,
            weight_cap=settings.weight_cap,
            loss="gspo-token" if distils and settings.loss == "gspo" else settings.loss,
            reply_lengths=[example.trained_tokens for example in examples],
        )
        gap_T = (proximal_T - behaviour_T).abs()
        metrics["clipped_share"] = self._token_mean(clipped_T)
        metrics["capped_share"] = self._token_mean(capped_T)
        if has_gap:
            metrics["logprob_gap"] = self._token_mean(gap_T)
        if has_gap and self._fresh_tokens:
            fresh_T = gap_T.new_tensor([flag for e in examples for flag in e.trained(e.fresh)])
            metrics["fresh_logprob_gap"] = (gap_T * fresh_T).sum() / self._fresh_tokens
        if settings.kl_weight:
            reference_T = self._precomputed("reference", examples)
            assert reference_T is not None
            kl_T = kl_terms(logprobs_T, anchor_T, reference_T.to(device))
            loss_T, metrics["kl"] = loss_T + settings.kl_weight * kl_T, self._token_mean(kl_T)
        return {"loss": (loss_T * per_token(self._token_weight)).sum(), **metrics}

    def _dpo(self, examples: list[Example], logprobs_T: torch.Tensor) -> dict[str, torch.Tensor]:
        reference_T = self._precomputed("reference", examples)
        assert reference_T is not None
        log_ratio_T = logprobs_T - reference_T.to(logprobs_T.device)
        replies = log_ratio_T.split([example.trained_tokens for example in examples])
        log_ratio_R = torch.stack([reply.sum() for reply in replies])
        loss_P, margin_P = dpo_terms(log_ratio_R[0::2], log_ratio_R[1::2], beta=self._settings.beta)
        terms = {"loss": loss_P, "pair_margin": margin_P, "pair_accuracy": margin_P > 0}
        return {name: term.sum() / (len(self._examples) // 2) for name, term in terms.items()}

    def _token_mean(self, values_T: torch.Tensor) -> torch.Tensor:
        return values_T.sum() / max(1, self._tokens)

    def _token_weight(self, example: Example) -> float:
        return token_weight(
            self._options.loss_mean,
            reply_tokens=example.trained_tokens,
            tokens=self._tokens,
            replies=len(self._examples),
            constant_length=self._settings.constant_length or self._job.max_tokens,
        )
