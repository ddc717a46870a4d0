"""Applies an objective to a micro-batch: its part of the update's loss, and its measurements."""

from collections.abc import Callable, Sequence
from statistics import fmean

import torch

from rollmill.pipeline.training import objectives
from rollmill.pipeline.training.examples import Example, Unit
from rollmill.pipeline.training.job import Measurements, TrainingJob

Lookup = Callable[[str, Sequence[Example]], torch.Tensor | None]
"""Gives the `proximal` or `reference` log-probabilities of examples, if they were recorded."""


class UpdateLoss:
    """All means are over the whole update, so the parts add up however it is cut or spread."""

    def __init__(self, job: TrainingJob, update: list[Unit], recorded: Lookup) -> None:
        self._job, self._settings, self._recorded = job, job.settings, recorded
        self._examples = [example for unit in update for example in unit]
        self._tokens = sum(sum(example.mask) for example in self._examples)
        self._fresh_tokens = sum(sum(e.mask) for e in self._examples if self._is_fresh(e))

    def part(
        self, examples: list[Example], logprobs_T: torch.Tensor, entropy_T: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        """`loss`, and other measurements. For DPO, each chosen example precedes its rejected."""
        flags = [flag for example in examples for flag in example.mask]
        mask_T = torch.tensor(flags, device=logprobs_T.device)
        if self._settings.algo == "grpo":
            parts = self._grpo(examples, logprobs_T, mask_T)
        elif self._settings.algo == "dpo":
            parts = self._dpo(examples, logprobs_T)
        else:
            parts = {"loss": self._by_token(-logprobs_T[mask_T])}
        return parts | {"entropy": self._by_token(entropy_T[mask_T])}

    def data_measurements(self) -> Measurements:
        examples, job = self._examples, self._job
        measured = {
            "rollouts": len(examples),
            "tokens": self._tokens,
            "reward": fmean(example.reward for example in examples),
            "reply_tokens": fmean(len(example.completion) for example in examples),
        }
        ages = [job.start.version - e.version for e in examples if e.version is not None]
        if ages and job.oldest_version is not None:
            measured |= {"staleness": fmean(ages), "highest_staleness": max(ages)}
        return measured

    def _grpo(
        self, examples: list[Example], all_T: torch.Tensor, mask_T: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        settings, logprobs_T = self._settings, all_T[mask_T]

        def each_token(value_of: Callable[[Example], float]) -> torch.Tensor:
            counts = torch.tensor([sum(example.mask) for example in examples])
            values = torch.tensor([float(value_of(example)) for example in examples])
            return values.repeat_interleave(counts).to(all_T.device)

        def recorded(kind: str) -> torch.Tensor:
            values_T = self._recorded(kind, examples)
            return logprobs_T.detach() if values_T is None else values_T.to(all_T.device)[mask_T]

        proximal_T = recorded("proximal")
        stored = [value for example in examples for value in example.behaviour or ()]
        behaviour_T = all_T.new_tensor(stored)[mask_T] if stored else proximal_T
        anchor_T = proximal_T if settings.decoupled else behaviour_T
        loss_T, clipped_T, capped_T = objectives.grpo_terms(
            logprobs_T,
            anchor_T,
            behaviour_T,
            each_token(lambda example: example.advantage),
            clip_low=settings.clip_low,
            clip_high=settings.clip_high,
            weight_cap=settings.weight_cap,
        )
        gap_T = (proximal_T - behaviour_T).abs()
        parts = {
            "clipped_share": self._by_token(clipped_T),
            "capped_share": self._by_token(capped_T),
            "logprob_gap": self._by_token(gap_T),
        }
        if self._fresh_tokens:
            fresh_T = gap_T * each_token(self._is_fresh)
            parts["fresh_logprob_gap"] = fresh_T.sum() / self._fresh_tokens
        if settings.kl_weight:
            kl_T = objectives.kl_terms(logprobs_T, anchor_T, recorded("reference"))
            loss_T, parts["kl"] = loss_T + settings.kl_weight * kl_T, self._by_token(kl_T)
        return {"loss": (loss_T * each_token(self._token_share)).sum(), **parts}

    def _dpo(self, examples: list[Example], logprobs_T: torch.Tensor) -> dict[str, torch.Tensor]:
        reference_T = self._recorded("reference", examples)
        assert reference_T is not None
        gains_T = logprobs_T - reference_T.to(logprobs_T.device)
        replies = gains_T.split([len(example.completion) for example in examples])
        gains_R = torch.stack([reply.sum() for reply in replies])
        loss_P, margin_P = objectives.dpo_terms(
            gains_R[0::2], gains_R[1::2], beta=self._settings.beta
        )
        terms = {"loss": loss_P, "pair_margin": margin_P, "pair_accuracy": margin_P > 0}
        return {name: term.sum() / (len(self._examples) // 2) for name, term in terms.items()}

    def _by_token(self, values_T: torch.Tensor) -> torch.Tensor:
        return values_T.sum() / max(1, self._tokens)

    def _token_share(self, example: Example) -> float:
        return objectives.token_share(
            self._settings.loss_mean,
            own_tokens=sum(example.mask),
            tokens=self._tokens,
            replies=len(self._examples),
            constant_length=self._settings.constant_length or self._job.max_tokens,
        )

    def _is_fresh(self, example: Example) -> bool:
        """Its sampler claims to have had the very weights that the trainer starts from."""
        return example.policy_id == self._job.start.policy_id
