import re

from backend import SERVER
from bespokelabs import curator
from datasets import Dataset, load_dataset


class Solver(curator.LLM):
    return_completions_object = True

    def prompt(self, input):
        return f"{input['question']}\n\nPut your final answer in \\boxed{{}}."

    def parse(self, input, response):
        texts = [choice["message"]["content"] for choice in response["choices"]]
        right = [text for text in texts if f"\\boxed{{{input['answer']}}}" in text]
        return {**input, "completion": min(right, key=len, default="")}


def ngrams(text):
    words = re.findall(r"\w+", text.lower())
    return {tuple(words[start : start + 13]) for start in range(len(words) - 12)}


problems = load_dataset("csv", data_files="problems.csv", split="train")
test_set = load_dataset("csv", data_files="test-set.csv", split="train")
seen = set().union(*map(ngrams, test_set["question"]))
solved = Solver("gpt-4.1-mini", generation_params={"n": 4}, **SERVER)(problems).dataset
clean = solved.filter(lambda row: row["completion"] and not ngrams(row["question"]) & seen)
Dataset.from_list(list({row["question"]: row for row in clean}.values())).to_parquet(
    "result.parquet"
)
