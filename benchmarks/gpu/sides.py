"""rollmill's sampler and trainer, and a trainer of transformers and PEFT alone."""

import random

import torch
import transformers
from peft import PeftModel

from rollmill.pipeline.engines.embedded.adapters import LoraSwitcher
from rollmill.pipeline.engines.embedded.decoder import Completion, Decoder, Job
from rollmill.pipeline.models.loading import load_network
from rollmill.pipeline.models.micro_batches import micro_batches
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.engine import SamplingSettings
from rollmill.pipeline.recipe.training import TrainSettings
from rollmill.pipeline.training.distributed import ProcessGroup
from rollmill.pipeline.training.examples import Example
from rollmill.pipeline.training.job import SchedulePosition, TrainingJob
from rollmill.pipeline.training.losses import UpdateLoss
from rollmill.pipeline.training.memory import Workload, training_memory
from rollmill.pipeline.training.networks import meta_policy
from rollmill.pipeline.training.train_state import TrainState

RATE = 1e-6


class Sampler:
    def __init__(self, base, adapter, device):
        self.network = load_network(base, device, "bfloat16")
        assert LoraSwitcher(self.network, base).switch_to(adapter)
        self._decoder = Decoder(self.network, frozenset(), batch_tokens=1 << 16)

    def groups(self, requests):
        """A request is a prompt, the number of its replies, and their length."""
        rng, sampling, jobs = random.Random(0), SamplingSettings(temperature=1), []
        for prompt, count, length in requests:
            replies = [Completion(random.Random(rng.random())) for _ in range(count)]
            jobs.append(Job(prompt, sampling, length, replies))
        self._decoder.waiting.extend(jobs)
        while self._decoder.busy:
            self._decoder.step()

        def example(job, reply):
            tokens = job.prompt, reply.token_ids, [True] * len(reply.token_ids)
            return Example(*tokens, advantage=rng.gauss(0, 1), behaviour=reply.logprobs)

        return [[example(job, reply) for reply in job.completions] for job in jobs]


class Trainer:
    def __init__(self, base, adapter, device, budget):
        self._budget = budget
        settings = TrainSettings(
            dtype="bfloat16",
            gradient_checkpointing=True,
            loss_mean="token",
            micro_batch_tokens=budget,
        )
        self._job = TrainingJob(
            files=[],
            other_template=frozenset(),
            base=base,
            chat=None,
            start=Policy.of(1, base.revision, adapter),
            settings=settings,
            seed=0,
            round=0,
            max_tokens=1,
            oldest_version=None,
            schedule_position=SchedulePosition(),
            policy_folder=adapter.with_name("unwritten"),
            checkpoint_folder=adapter.with_name("unwritten"),
        )
        self._state = TrainState(self._job, ProcessGroup(device))
        self.network, self.parameters = self._state.model.network, self._state.parameters

    def backward(self, examples):
        """Returns each example's log-probabilities."""
        model, units, found = self._state.model, [(example,) for example in examples], {}
        loss = UpdateLoss(self._job, units, lambda *_: None)
        for batch in micro_batches(units, self._budget, trees=model.supports_trees):
            logprobs_T, entropy_T = model(batch)
            loss.micro_batch(batch.examples, logprobs_T, entropy_T)["loss"].backward()
            parts = logprobs_T.detach().split([e.trained_tokens for e in batch.examples])
            found.update(zip(map(id, batch.examples), parts, strict=True))
        return [found[id(example)] for example in examples]

    def step(self, examples):
        self.backward(examples)
        self._state.step(RATE, 0)

    def estimated_memory(self, tokens, rows):
        job = self._job
        network, dtype = meta_policy(job.base, job.start, job.settings)
        work = Workload(tokens, rows, repeats=True)
        return training_memory(network, job.settings, work, dtype).total


class PlainTrainer:
    """Padded rows up to the same token budget, with logits for the replies alone."""

    def __init__(self, base, adapter, device, budget, dtype=torch.bfloat16):
        network = transformers.AutoModelForCausalLM.from_pretrained(
            base.name, **base.loading_options, dtype=dtype, device_map=device, use_kernels=False
        )
        enable = getattr(network, "activation_checkpointing_enable", None)  # its newer name
        (enable or network.gradient_checkpointing_enable)({"use_reentrant": False})
        self._model = PeftModel.from_pretrained(network, adapter, is_trainable=True).train()
        self._budget, self._device = budget, device
        self.parameters = {n: p for n, p in self._model.named_parameters() if p.requires_grad}
        self._optimizer = torch.optim.AdamW(self.parameters.values(), RATE)

    def backward(self, examples):
        tokens, found = sum(len(example.completion) for example in examples), []
        for batch in self._batches(examples):
            rows = [torch.tensor(example.prompt + example.completion) for example in batch]
            ids_BT = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self._device)
            targets_BT = ids_BT[:, len(batch[0].prompt) :]
            logits_BTV = self._model(
                input_ids=ids_BT[:, :-1], logits_to_keep=targets_BT.shape[1], use_cache=False
            ).logits
            logprobs_BT = -torch.nn.functional.cross_entropy(
                logits_BTV.flatten(0, 1).float(), targets_BT.flatten(), reduction="none"
            ).view_as(targets_BT)
            del logits_BTV
            own = [(e, row[: len(e.completion)]) for e, row in zip(batch, logprobs_BT, strict=True)]
            (-sum(e.advantage * row.sum() for e, row in own) / tokens).backward()
            found += [row.detach() for _, row in own]
        return found

    def step(self, examples):
        self.backward(sorted(examples, key=lambda example: (example.prompt, len(example))))
        torch.nn.utils.clip_grad_norm_(self.parameters.values(), 1)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _batches(self, examples):
        batch = []
        for example in examples:
            padded = max(map(len, [*batch, example])) * (len(batch) + 1)
            if batch and (padded > self._budget or example.prompt != batch[0].prompt):
                yield batch
                batch = []
            batch.append(example)
        yield batch
