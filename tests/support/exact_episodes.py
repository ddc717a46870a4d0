"""Episodes with tools' results and user messages, and a plain reference for training on them."""

import itertools
import math
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from unittest import mock

import torch
from peft import PeftModel

import rollmill
from rollmill.pipeline.training.losses import UpdateLoss
from rollmill.pipeline.training.train_state import TrainState
from support.runs import groups_of
from support.tiny_models import load_plain, plain_logprobs

BETA = 0.1


def add(a: int, b: int) -> str:
    """Adds."""
    return f"The sum is {a + b}."


class Talk(rollmill.Episode):
    tools = (add,)

    def step(self, reply):
        is_last = sum(message["role"] == "assistant" for message in reply.messages) > 2
        return self.score(reply) if is_last else "Once more, in one word."

    def score(self, reply):
        """Arbitrary, so that any model's groups are mixed."""
        text = "".join(message["content"] or "" for message in reply.messages)
        score = zlib.crc32(text.encode()) % 100 / 100
        return rollmill.Verdict(score, correct=score > 0.2)


class Talking(rollmill.Environment):
    score_kind = "graded"

    def task(self, key):
        return rollmill.Task(f"Add {key.index} and {2 + (key.split == 'eval')}. Be brief.")

    def episode(self, task):
        return Talk()


def generate(out, model, fields):
    recipe = Path(out).with_suffix(".yaml")
    recipe.write_text(f"env: {{name: {__file__}, max_turns: 4}}\npolicy: {{model: {model}}}")
    own = {"filter.min_pass_rate": 0, "filter.max_pass_rate": 1, "sampling.temperature": 0.8}
    rollmill.generate(recipe, out=out, seed=0, set=own | fields)


@dataclass
class Update:
    """What the trainer computed."""

    examples: list = field(default_factory=list)
    logprobs: dict = field(default_factory=dict)
    gradients: dict = field(default_factory=dict)
    metrics: dict = field(default_factory=dict)


def train_once(run, algo, out, fields=None):
    update, micro_batch, step = Update(), UpdateLoss.micro_batch, TrainState.step

    def watched_batch(loss, examples, logprobs, entropy):
        parts = logprobs.detach().split([sum(example.mask) for example in examples])
        update.examples += examples
        update.logprobs |= {e.id: part for e, part in zip(examples, parts, strict=True)}
        return micro_batch(loss, examples, logprobs, entropy)

    def watched_step(state, *arguments):
        update.gradients = {name: p.grad.clone() for name, p in state.parameters.items()}
        return step(state, *arguments)

    own = {"train.beta": BETA, "train.pairs_per_task": 9, "train.dtype": "float32"}
    with (
        mock.patch.object(UpdateLoss, "micro_batch", watched_batch),
        mock.patch.object(TrainState, "step", watched_step),
    ):
        trained = rollmill.train(run, algo=algo, out=out, set=own | (fields or {}))
    [update.metrics] = trained.figures["steps"]
    return update


def sampled(row):
    """From the segments, which the trainer does not use for its mask."""
    own = ([s["origin"] == "sampled"] * s["length"] for s in row["segments"])
    return torch.tensor([*itertools.chain.from_iterable(own)])


def as_stored(row):
    return row["prompt_token_ids"], row["completion_token_ids"], sampled(row)


def with_shifted_mask(row):
    prompt, completion, mask = as_stored(row)
    return prompt, completion, mask.roll(1)


def largest_gap_by_turn(update, rows):
    """Between the trainer's log-probabilities and the stored ones."""
    gaps = {}
    for row in (row for row in rows if row["rollout_id"] in update.logprobs):
        stored = torch.tensor(row["logprobs"])[sampled(row)]
        lengths = [s["length"] for s in row["segments"] if s["origin"] == "sampled"]
        for turn, part in enumerate((update.logprobs[row["rollout_id"]] - stored).split(lengths)):
            gaps[turn] = max(gaps.get(turn, 0), part.abs().max().item())
    return [gaps[turn] for turn in sorted(gaps)]


class Reference:
    """Each loss by transformers and PEFT alone, one row at a time and with all of its logits."""

    def __init__(self, model, adapter, rows):
        self._network = PeftModel.from_pretrained(load_plain(model), adapter, is_trainable=True)
        self._rows = {row["rollout_id"]: row for row in rows}

    def distance(self, update, algo, tokens_of=as_stored):
        """The norm of the two gradients' difference, as a share of this one's norm."""
        self._tokens_of = tokens_of
        self._network.zero_grad()
        for term in getattr(self, f"_{algo}")([self._rows[e.id] for e in update.examples]):
            term.backward()
        own = {name: p.grad for name, p in self._network.named_parameters() if p.requires_grad}
        assert own.keys() == update.gradients.keys()
        errors = [(own[name] - theirs).norm() for name, theirs in update.gradients.items()]
        return math.hypot(*errors) / math.hypot(*(value.norm() for value in own.values()))

    def _logprobs(self, row, temperature=1.0):
        prompt, completion, mask = self._tokens_of(row)
        return plain_logprobs(self._network, prompt, completion, temperature)[mask]

    def _count(self, rows):
        return sum(torch.as_tensor(self._tokens_of(row)[2]).sum() for row in rows)

    def _sft(self, rows):
        for row in rows:
            yield -self._logprobs(row).sum() / self._count(rows)

    def _dpo(self, rows):
        for pair in zip(rows[::2], rows[1::2], strict=True):
            with torch.no_grad(), self._network.disable_adapter():
                base = [self._logprobs(row).sum() for row in pair]
            chosen, rejected = (self._logprobs(row).sum() for row in pair)
            margin = BETA * (chosen - base[0] - rejected + base[1])
            yield -torch.nn.functional.logsigmoid(margin) / (len(rows) // 2)

    def _grpo(self, rows):
        """On policy, where nothing is clipped or capped."""
        for group in groups_of(rows):
            rewards = [row["reward"] for row in group]
            for row in group:
                advantage = (row["reward"] - fmean(rewards)) / (stdev(rewards) + 1e-4)
                stored = torch.tensor(row["logprobs"])[sampled(row)]
                ratio = (self._logprobs(row, row["temperature"]) - stored).exp()
                yield -advantage * ratio.sum() / self._count(rows)


def seen_roles(rows):
    """Of the messages between two replies."""
    roles = [[m["role"] for m in row["messages"][len(row["prompt"]) :]] for row in rows]
    return {role for own in roles for role, then in itertools.pairwise(own) if then == "assistant"}
