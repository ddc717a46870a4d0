"""Atropos, spared tokenizing, since no other side stores token ids here.

Its `process` command takes one group at a time, and `serve` also posts every group to a trainer's
API. To give it the best of both, this runs the steps of `process` for many groups at once.
"""

import asyncio
import logging

from atroposlib.envs.base import APIServerConfig, BaseEnv, BaseEnvConfig
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from work import GROUP_SIZE, MODEL, for_each_task, request, score


class Counter(BaseEnv):
    async def collect_trajectories(self, item):
        reply = await self.server.chat_completion(**request(item))
        texts = [choice.message.content for choice in reply.choices]
        scores = [score(text, item["answer"]) for text in texts]
        tokens = {"tokens": [[]] * len(texts), "masks": [[]] * len(texts)}
        return {**item, **tokens, "completions": texts, "scores": scores}, []

    async def add_rollouts_for_wandb(self, scored_data, item=None):
        pass

    async def get_next_item(self):
        raise NotImplementedError

    async def evaluate(self):
        raise NotImplementedError


async def process(work):
    tokenizer = str(work.out / "tokenizer")  # it must load one
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE())).save_pretrained(tokenizer)
    config = BaseEnvConfig(
        group_size=GROUP_SIZE,
        tokenizer_name=tokenizer,
        use_wandb=False,
        ensure_scores_are_not_same=False,
        data_path_to_save_groups=str(work.out / "groups.jsonl"),
    )
    server = APIServerConfig(
        model_name=MODEL, base_url=work.url, api_key="none", health_check=False
    )
    env = Counter(config, [server])
    env.max_token_len = config.max_token_length

    async def step(task):
        group, _ = await env.collect_trajectories(task)
        await env.handle_send_to_api(group, task, do_send_to_api=False)

    await for_each_task(work, step)
    env.jsonl_writer.close()


def run(work):
    logging.disable(logging.INFO)
    asyncio.run(process(work))
