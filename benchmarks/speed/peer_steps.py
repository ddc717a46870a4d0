"""The peers' side: TRL's GRPO trainer, or `transformers.generate` where nothing is trained."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, set_seed

from rollmill.pipeline.envs.task import TaskKey
from rollmill.pipeline.scoring.verdict import Reply
from speed.mixed_letters import MixedLetters, untied
from speed.model_turns import Turns
from speed.model_work import (
    GROUP_SIZE,
    LEARNING_RATE,
    LEVEL,
    LORA_ALPHA,
    LORA_RANK,
    PREFILL,
    SEED,
    TEMPERATURE,
)


class Peer:
    def __init__(self, turns: Turns) -> None:
        set_seed(SEED)
        self.turns, self.work = turns, turns.work
        self.tokenizer = AutoTokenizer.from_pretrained(self.work.model, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.network = AutoModelForCausalLM.from_pretrained(self.work.model, dtype=torch.float32)
        self.env = MixedLetters(MixedLetters.Settings(name="letter-counting", thinking="optional"))
        count = self.work.steps * self.work.groups
        self.tasks = [self.env.task(TaskKey(SEED, "train", index, LEVEL)) for index in range(count)]
        render = self.tokenizer.apply_chat_template
        self.prompts = [
            render(task.prompt, tokenize=False, add_generation_prompt=True) + PREFILL
            for task in self.tasks
        ]

    def generate(self) -> None:
        work, tokenizer = self.work, self.tokenizer
        network = self.network.to(work.device).eval()
        self.turns.loaded()
        for first in range(0, len(self.prompts), work.groups):
            own = self.prompts[first : first + work.groups]
            prompts, replies = [prompt for prompt in own for _ in range(GROUP_SIZE)], []
            for start in range(0, len(prompts), work.peer_batch):
                batch = prompts[start : start + work.peer_batch]
                inputs = tokenizer(batch, padding=True, return_tensors="pt").to(work.device)
                with torch.inference_mode():
                    output = network.generate(
                        **inputs,
                        do_sample=True,
                        temperature=TEMPERATURE,
                        top_k=0,
                        top_p=1.0,
                        max_new_tokens=work.max_tokens,
                    )
                new = output[:, inputs["input_ids"].shape[1] :]
                tokenizer.batch_decode(new)
                replies += new.tolist()
            self.turns.stop_clock()
            end = tokenizer.eos_token_id
            lengths = (reply.index(end) + 1 if end in reply else len(reply) for reply in replies)
            self.turns.report(tokenizer(prompts)["input_ids"], sum(lengths))

    def train(self) -> None:
        from datasets import Dataset
        from peft import LoraConfig
        from trl import GRPOConfig, GRPOTrainer

        work, turns, tokenizer, scored = self.work, self.turns, self.tokenizer, {}
        no_token = [self.network.config.vocab_size]

        def reward(prompts, completions, completion_ids, index, **_):
            scored.update(prompts=prompts, reply_tokens=sum(map(len, completion_ids)))
            cut_off = [ids[-1] != tokenizer.eos_token_id for ids in completion_ids]
            verdicts = (
                self.env.score(self.tasks[task], Reply(PREFILL + text, cut_off=cut))
                for task, text, cut in zip(index, completions, cut_off, strict=True)
            )
            return [untied(verdict.score, place) for place, verdict in enumerate(verdicts)]

        class HeldBetweenSteps(TrainerCallback):
            def on_train_begin(self, *_, **__):
                turns.loaded()

            def on_step_end(self, *_, **__):
                turns.stop_clock()
                turns.report(tokenizer(scored["prompts"])["input_ids"], scored["reply_tokens"])

        config = GRPOConfig(
            output_dir="trl",
            max_steps=work.steps,
            num_generations=GROUP_SIZE,
            per_device_train_batch_size=work.peer_batch,
            gradient_accumulation_steps=work.rollouts // work.peer_batch,
            max_completion_length=work.max_tokens,
            generation_kwargs={"eos_token_id": no_token} if work.fills_limit else None,
            temperature=TEMPERATURE,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            shuffle_dataset=False,
            beta=0.0,
            bf16=False,
            gradient_checkpointing=False,
            use_cpu=work.device == "cpu",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            seed=SEED,
        )
        trainer = GRPOTrainer(
            self.network,
            reward,
            config,
            Dataset.from_dict({"prompt": self.prompts, "index": range(len(self.prompts))}),
            processing_class=tokenizer,
            callbacks=[HeldBetweenSteps()],
            peft_config=LoraConfig(
                r=LORA_RANK,
                lora_alpha=LORA_ALPHA,
                target_modules="all-linear",
                task_type="CAUSAL_LM",
            ),
        )
        if work.fills_limit:
            trainer.eos_token_ids = no_token
        trainer.train()


if __name__ == "__main__":
    peer = Peer(Turns())
    peer.train() if peer.work.trains else peer.generate()
