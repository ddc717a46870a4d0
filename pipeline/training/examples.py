"""A rollout as the losses see it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rollmill.pipeline.models.token_sequence import TokenSequence


@dataclass(frozen=True)
class Example(TokenSequence):
    advantage: float = 0.0
    behaviour: list[float] | None = None
    """The sampler's log-probabilities. None: taken to be on-policy."""
    id: str = ""
    reward: float | None = 0.0
    """None where the row is unscored."""
    versions: Mapping[int, int] = field(default_factory=dict)
    """How many of the trained tokens each policy sampled, as far as that is known."""
    fresh: Sequence[bool] = ()
    """GRPO: whether each token was sampled from the policy that the trainer starts from."""
    ignored_tokens: int = 0
    """Sampled ones that `mask_cut_off` or `max_staleness` took out of the mask."""
    teacher: Sequence[float] = ()
    """Distillation: the teacher's log-probabilities."""
    is_reweighted: bool = False
    """It was sampled at another temperature than it is trained at, so `behaviour` is far off."""


Unit = tuple[Example, ...]
"""What one forward pass must hold together: a chosen and a rejected reply, or one reply."""
