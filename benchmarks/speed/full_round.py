"""A script: prints the seconds of the second round of letter counting, in rollmill or in TRL."""

import argparse
import tempfile
import time
from functools import partial

import rollmill
from rollmill.pipeline.envs.letter_counting import LetterCounting
from rollmill.pipeline.store.run_settings import Invocation, resolve

_ENDS = "SELECT epoch(created_at) FROM metrics WHERE name = 'finished' ORDER BY round"


def with_rollmill(fields, small, out):
    # A third round, since the last one ends with an evaluation.
    run = rollmill.run("letter-counting", small=small, rounds=3, set=fields, out=out)
    first, second, _ = rollmill.query(run, _ENDS).to_series()
    return second - first


def with_trl(fields, small, out):
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    recipe = resolve(Invocation("run", "letter-counting", small, fields), None)[1]
    env, sampling, train, ends = LetterCounting(recipe.env), recipe.sampling, recipe.train, []
    level, tokenizer = recipe.curriculum.level, AutoTokenizer.from_pretrained(recipe.policy.model)
    prefill = sampling.prefill
    tasks = [env.task(rollmill.TaskKey(0, "train", n, level)) for n in range(2 * recipe.groups)]

    def reward(completions, completion_ids, index, **_):
        replies = (
            rollmill.Reply(prefill + text, cut_off=ids[-1] != tokenizer.eos_token_id)
            for text, ids in zip(completions, completion_ids, strict=True)
        )
        return [env.score(tasks[n], reply).score for n, reply in zip(index, replies, strict=True)]

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.monotonic())

    on_a_gpu = {"use_vllm": True, "vllm_mode": "colocate", "vllm_enable_sleep_mode": True}
    on_a_gpu |= {"vllm_gpu_memory_utilization": 0.6, "vllm_max_model_length": 16384}
    config = GRPOConfig(
        output_dir=out,
        max_steps=2,
        num_generations=sampling.group_size,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=recipe.groups * sampling.group_size,
        max_completion_length=sampling.max_tokens,
        temperature=sampling.temperature,
        learning_rate=train.learning_rate,
        gradient_checkpointing=train.gradient_checkpointing,
        model_init_kwargs={"dtype": "float32" if small else "bfloat16"},
        bf16=not small,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        **({"use_cpu": True} if small else on_a_gpu),
    )
    render = partial(tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True)
    prompts = {
        "prompt": [render(task.prompt) + prefill for task in tasks],
        "index": range(len(tasks)),
    }
    lora = LoraConfig(
        r=train.lora_rank,
        lora_alpha=train.lora_alpha,
        target_modules="all-linear",
        task_type="CAUSAL_LM",
    )
    GRPOTrainer(
        recipe.policy.model,
        reward,
        config,
        Dataset.from_dict(prompts),
        callbacks=[Clock()],
        peft_config=lora,
    ).train()
    return ends[1] - ends[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=["rollmill", "trl"])
    parser.add_argument("groups", type=int)
    parser.add_argument("max_tokens", type=int)
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    fields = {"groups": options.groups, "sampling.max_tokens": options.max_tokens}
    fields |= {"curriculum.level": 1 if options.rehearse else 3, "evaluation.tasks": 1}
    fields |= {"filter.min_pass_rate": 0, "filter.max_pass_rate": 1, "max_staleness": 0}
    with tempfile.TemporaryDirectory() as scratch:
        side = with_rollmill if options.side == "rollmill" else with_trl
        print(f"\n{side(fields, options.rehearse, scratch)}")
