from backend import SERVER
from bespokelabs import curator
from datasets import load_dataset
from order import Order


class Extractor(curator.LLM):
    response_format = Order

    def prompt(self, input):
        return f"Extract the order: {input['text']}"

    def parse(self, input, response):
        return {**input, **response.model_dump()}


orders = load_dataset("csv", data_files="orders.csv", split="train")
Extractor("gpt-4.1-mini", **SERVER)(orders).dataset.to_parquet("result.parquet")
