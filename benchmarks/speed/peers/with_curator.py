"""Bespoke Curator on its `openai` backend, which calls aiohttp itself and bypasses litellm."""

import logging

from bespokelabs import curator
from datasets import Dataset
from work import GROUP_SIZE, MAX_TOKENS, MODEL, score


class Counter(curator.LLM):
    return_completions_object = True  # else it keeps only the first of a request's answers

    def prompt(self, input):
        return input["prompt"]

    def parse(self, input, response):
        texts = [choice["message"]["content"] for choice in response["choices"]]
        scores = [score(text, input["answer"]) for text in texts]
        return {**input, "completions": texts, "scores": scores}


def run(work):
    logging.getLogger("curator").setLevel(logging.WARNING)  # else it logs a line a request
    backend = {
        "base_url": work.url,
        "api_key": "none",
        "max_concurrent_requests": work.in_flight,
        "max_requests_per_minute": 10**9,
        "max_tokens_per_minute": 10**13,
    }
    sampling = {"n": GROUP_SIZE, "max_tokens": MAX_TOKENS}
    counter = Counter(MODEL, backend="openai", backend_params=backend, generation_params=sampling)
    counter(Dataset.from_list(work.tasks), working_dir=str(work.out))
