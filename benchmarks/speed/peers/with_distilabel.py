"""distilabel, scoring inside the generating step, which spares it a step's queues."""

import os

from distilabel.models import OpenAILLM
from distilabel.pipeline import Pipeline
from distilabel.steps import LoadDataFromDicts, StepResources
from distilabel.steps.tasks import Task
from work import GROUP_SIZE, MAX_TOKENS, MODEL, score

# A replica, which is a process, waits for its whole batch. Several keep the server and cores busy.
BATCH_SIZE = 64


class Counter(Task):
    @property
    def inputs(self):
        return ["prompt", "answer"]

    @property
    def outputs(self):
        return ["completions", "scores"]

    def format_input(self, input):
        return [{"role": "user", "content": input["prompt"]}]

    def format_output(self, output, input=None):
        return {"completions": output, "scores": score(output, input["answer"])}


def run(work):
    os.environ["DISTILABEL_LOG_LEVEL"] = "WARNING"
    sampling = {"max_new_tokens": MAX_TOKENS}
    llm = OpenAILLM(model=MODEL, base_url=work.url, api_key="none", generation_kwargs=sampling)
    with Pipeline("letters", cache_dir=work.out) as pipeline:
        counter = Counter(
            llm=llm,
            num_generations=GROUP_SIZE,
            group_generations=True,
            add_raw_input=False,
            add_raw_output=False,
            input_batch_size=BATCH_SIZE,
            resources=StepResources(replicas=work.in_flight // BATCH_SIZE),
            use_cache=False,
        )
        LoadDataFromDicts(data=work.tasks, batch_size=work.in_flight, use_cache=False) >> counter
    pipeline.run(use_cache=False)
