"""`rollmill init`, and the files that it writes."""

import json
import os
import shlex
from importlib.util import find_spec
from pathlib import Path

from rollmill.flows.display import Block, CommandOutput, TextTable, shell_path, suggestions
from rollmill.flows.options import Command, argument, option
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.paths import expanded

_MODEL = """
policy:
  engine: embedded      # in this process; `openai` for any chat API, or `vllm`
  model: HuggingFaceTB/SmolLM2-135M-Instruct
"""
_REWARD_RECIPE = f"""\
# `rollmill recipe` with this file prints every setting.
env:
  name: rewards
  tasks: tasks.jsonl    # or CSV, Parquet, xlsx, a Hub dataset
  template: Name the capital of {{country}}.
  rewards: [reward.py:names_the_answer]
{_MODEL}
sampling:
  group_size: 4         # replies to each task
  max_tokens: 96
"""
_REWARD = '''\
"""A reward function takes, by name, the reply and any column of tasks.jsonl."""

import re


def names_the_answer(final_text: str, answer: str) -> float:
    """1 is right and 0 is wrong. `final_text` is the reply without its reasoning."""
    return float(bool(re.search(rf"\\b{re.escape(answer)}\\b", final_text, re.IGNORECASE)))
'''
_CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Peru": "Lima",
    "Canada": "Ottawa",
    "Australia": "Canberra",
    "Morocco": "Rabat",
    "Turkey": "Ankara",
    "Nigeria": "Abuja",
    "Vietnam": "Hanoi",
    "Ghana": "Accra",
    "Slovenia": "Ljubljana",
}
_ENVIRONMENT_RECIPE = f"""\
# `rollmill recipe` with this file prints every setting.
env:
  name: environment.py
{_MODEL}
groups: 12              # tasks to sample
sampling:
  group_size: 4         # replies to each
  max_tokens: 96
evaluation:
  tasks: 30
"""
_ENVIRONMENT = '''\
"""An environment makes tasks and scores replies. rollmill does the rest."""

import re

from rollmill import Environment, Reply, Task, TaskKey, Verdict, split_of


class Addition(Environment):
    levels = 3

    def task(self, key: TaskKey) -> Task:
        """The same key must always give the same task."""
        rng, largest = key.rng(), 2 * 10 ** (key.level or 1)
        while True:
            a, b = rng.randint(1, largest), rng.randint(1, largest)
            prompt = f"What is {a} + {b}?"
            # The text decides which tasks are held out, so that none is ever trained on.
            if split_of(prompt, eval_share=0.2) == key.split:
                return Task([{"role": "user", "content": prompt}], str(a + b), level=key.level)

    def score(self, task: Task, reply: Reply) -> Verdict:
        numbers = re.findall(r"-?\\d+", reply.text.replace(",", ""))
        if not numbers:
            return Verdict(0.0, correct=False, format_error="no_answer")
        is_right = numbers[-1] == task.answer
        return Verdict(float(is_right), correct=is_right, given_answer=numbers[-1])
'''
_PURPOSES = {
    "recipe.yaml": "the model and the settings",
    "reward.py": "scores a reply",
    "tasks.jsonl": "a row for each task",
    "environment.py": "makes the tasks, and scores a reply",
}


class InitCommand(Command):
    """Write a recipe, a reward function and a few tasks to start from."""

    command = "init"
    examples = ("capitals", "sums --environment")

    name: str = argument("NAME", "the folder to write them to; no file is overwritten")
    environment: bool = option(
        "write an environment that makes its own tasks, in place of the other two", default=False
    )

    def execute(self) -> CommandOutput:
        if not self.name.strip():
            raise InputError("NAME is empty. Name a folder, or . for this one.")
        folder, files = expanded(self.name).absolute(), self._files()
        _write_new(folder, files)
        paths = {name: shell_path(folder / name) for name in files}
        generate, run = f"generate {paths['recipe.yaml']} --out", f"runs/{folder.resolve().name}"
        here = f"{generate} {shlex.quote(run)}"
        on_api = f"{generate} {shlex.quote(f'{run}-api')} --engine openai --model gpt-4.1-mini"
        blocks: list[Block] = [
            TextTable(["wrote", ""], [[paths[name], _PURPOSES[name]] for name in files])
        ]
        if find_spec("torch"):
            blocks += ["Run it on this machine, with a small model:", suggestions([here])]
        blocks += ["Run it on an API, with the key in OPENAI_API_KEY:", suggestions([on_api])]
        return CommandOutput(blocks, {"files": [str(folder / name) for name in files]}, out=folder)

    def _files(self) -> dict[str, str]:
        if self.environment:
            return {"recipe.yaml": _ENVIRONMENT_RECIPE, "environment.py": _ENVIRONMENT}
        rows = (json.dumps({"country": land, "answer": city}) for land, city in _CAPITALS.items())
        tasks = "".join(f"{row}\n" for row in rows)
        return {"recipe.yaml": _REWARD_RECIPE, "reward.py": _REWARD, "tasks.jsonl": tasks}


def _write_new(folder: Path, files: dict[str, str]) -> None:
    """All of them or none."""
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise InputError(
            f"{folder / taken[0]} exists, so nothing was written. Choose another NAME."
        )
    written = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            with (folder / name).open("x", encoding="utf-8") as file:
                written.append(folder / name)
                file.write(text)
    except OSError as error:
        for path in written:
            path.unlink()
        raise InputError(f"Cannot write to the folder {folder}: {error.strerror}.") from error
