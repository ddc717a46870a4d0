"""The commands that are killed: their servers, their steps, and what their results must be."""

import json
from collections import Counter, defaultdict
from pathlib import Path

from support.kills import checks
from support.kills.launcher import SAMPLING, THREADS, TRAINING
from support.kills.servers import LoggingServer, ResponseLog
from support.kills.steps import (
    CHECKPOINTING,
    JOURNALLING,
    JUDGING,
    LOADING,
    PLAYING,
    SCORING,
    SEALING,
)
from support.runs import read
from support.scripted_server import call, right_answer

_PRICE = {"input": 1, "output": 1}
_LADDER = {"start": 2, "highest": 4, "window": 6, "min_groups": 4}
_SUMS = '''
import time
import rollmill
from support.kills.servers import serial_of

def echo(number: int) -> int:
    """Gives the number back."""
    time.sleep(0.05)
    with open(CALLS, "a") as calls:
        print(number, time.monotonic(), file=calls)
    return number

class Sum(rollmill.Episode):
    def __init__(self):
        self.replies, self.kept, self.tools = [], 0, [self.keep]

    def keep(self, number: int) -> int:
        """Adds to what is kept."""
        self.kept += number
        return self.kept

    def step(self, reply):
        self.replies.append(serial_of(reply.text))
        if len(self.replies) == 3:
            return rollmill.Verdict(sum(self.replies) % 2)
        return str(sum(self.replies))

class Sums(rollmill.Environment):
    def task(self, key):
        return rollmill.Task(f"{key.split} {key.index}")

    def episode(self, task):
        return Sum()
'''


def _counts_in_waves(prompt, serial, rng):
    """Mostly right and then mostly wrong, so that the ladder keeps moving."""
    chance = 0.95 if serial // 100 % 2 else 0.05
    return f"<answer>{right_answer(prompt) if rng.random() < chance else 999}</answer>"


class Scenario:
    verb, modules, patches, samples = "generate", SAMPLING, (), True
    longest_wait_s = 4
    """Of a kill at a random moment."""

    def __init__(self, folder, seed, *, slow_share=0.02):
        self.folder, self.log, self._servers = Path(folder), ResponseLog(), []
        self._seed, self._slow_share = seed, slow_share
        self.folder.mkdir(parents=True, exist_ok=True)
        self.command = self._command()

    def check(self, run):
        """Returns what it counted, and the ages of the answers that were lost."""
        ages, uncounted = checks.check_payments(run, self.log)
        responses = self.log.responses
        counted = Counter(groups=checks.check_groups(run, self.by_round, self.group_size))
        counted.update(answers=sum(len(response.serials) for response in responses), lost=len(ages))
        counted.update(
            tokens=sum(response.tokens for response in responses), uncounted_tokens=uncounted
        )
        counted.update(in_flight=self.log.requests - len(responses))
        counted.update(self._check_more(run))
        return counted, ages

    def close(self):
        for server in self._servers:
            server.stop()

    def _command(self):
        recipe = {"keep": None, "seed": 0, **self._recipe()}
        recipe["sampling"] = {"group_size": self.group_size, "max_tokens": 64}
        (self.folder / "recipe.yaml").write_text(json.dumps(recipe))
        return [self.verb, self.folder / "recipe.yaml", "--groups", self.by_round[-1]]

    def _engine(self, say, engine="openai", most_choices=1000, **options):
        server = LoggingServer(self.log, say, self._seed, slow_share=self._slow_share, **options)
        server.most_choices = most_choices
        self._servers.append(server)
        where = {"engine": engine, "model": server.model, "base_url": server.url}
        return where | {"concurrency": 8, "price": _PRICE}

    def _check_more(self, run):
        return {}


class Counting(Scenario):
    """A ladder, and groups that take two requests each."""

    steps = JOURNALLING | SEALING | SCORING
    by_round, group_size = [160], 5

    def _recipe(self):
        policy = self._engine(_counts_in_waves, most_choices=3)
        return {"extends": "letter-counting", "policy": policy, "curriculum": _LADDER}

    def _check_more(self, run):
        return {"ladder_moves": checks.check_ladder(run)}


class Judged(Scenario):
    steps = JUDGING | SCORING | JOURNALLING | SEALING
    by_round, group_size = [50], 3

    def _recipe(self):
        policy = self._engine(lambda prompt, serial, rng: f"Because of {serial}.")
        judge = self._engine(lambda prompt, serial, rng: rf"\boxed{{{rng.choice('AB')}}}")
        return {"extends": "philosophy", "policy": policy, "judge": judge}

    def _check_more(self, run):
        count = len(read(run, "judgements"))
        checks.require(count == self.by_round[0] * 3 * 2, f"there are {count} judgements")
        checks.require({row["status"] for row in read(run)} == {"ok"}, "a row has no verdict")
        return {}


class Algebra(Scenario):
    """Answers that wait for the math verifier's worker processes."""

    steps = SCORING
    by_round, group_size = [100], 4

    def _recipe(self):
        policy = self._engine(lambda prompt, serial, rng: rf"\boxed{{\sqrt{{{serial % 50}}}}}")
        return {"extends": "math", "env": {"math_timeout_s": 60}, "policy": policy}

    def _check_more(self, run):
        checks.require({row["status"] for row in read(run)} == {"ok"}, "a row has no verdict")
        return {}


class Episodes(Scenario):
    """Five turns: steps and a tool that have state, and a tool that has none."""

    steps = PLAYING | JOURNALLING | SEALING
    by_round, group_size, tools = [24], 3, ("sums.py:echo",)

    def _recipe(self):
        self._calls = self.folder / "calls"
        (self.folder / "sums.py").write_text(f"CALLS = {str(self._calls)!r}{_SUMS}")
        policy = self._engine(self._say) | {"concurrency": 12}
        return {"env": {"name": "sums.py", "tools": self.tools}, "policy": policy}

    def _say(self, prompt, serial, rng):
        echo = call("echo", number=serial) * (prompt.turn == 1)
        return echo + self._keep(serial) * (prompt.turn % 2)

    def _keep(self, serial):
        return call("keep", number=serial)

    def _check_more(self, run):
        calls = defaultdict(list)
        for number, ended_at in map(str.split, self._calls.read_text().splitlines()):
            calls[number].append(float(ended_at))
        self._calls.unlink()
        checks.check_episodes(run, self.log, calls)
        return {}


class Interpreters(Episodes):
    """The state is in the sandbox of `python`, which no kill may leave behind."""

    steps, by_round, tools = PLAYING, [12], (*Episodes.tools, "python")

    def _keep(self, serial):
        return call("python", code=f"kept = globals().get('kept', 0) + {serial}\nkept")


class Rounds(Scenario):
    """A warm start and overlapping rounds from a starting policy, with the real trainer."""

    verb, modules, patches = "run", TRAINING, ("support.kills.parent:skip_prefect",)
    steps = LOADING | CHECKPOINTING
    by_round, group_size = [4, 10, 10], 4
    _EVALUATED = 4

    def _recipe(self):
        from support.random_policies import random_policy
        from support.tiny_models import make_model, make_tokenizer

        def say(prompt, serial, rng):  # all wrong but every fifth group or so, which is mixed
            right = serial % 20 in (0, 9, 10)
            return f"<answer>{right_answer(prompt) if right else 999}</answer>"

        model = make_model(self.folder / "model")
        policy = self._engine(say, "vllm", model=model, tokenizer=make_tokenizer())
        return {
            "extends": "letter-counting",
            "policy": policy | {"adapter": str(random_policy(model, self.folder, 0).folder)},
            "rounds": len(self.by_round) - 1,
            "warm_start": {"demonstrations": self.by_round[0]},
            "curriculum": _LADDER,
            "train": {"batch_size": 4, "checkpoint_every_s": 0, "keep_checkpoints": 1}
            | {"lora_rank": 8, "gradient_checkpointing": False},
            "evaluation": {"tasks": self._EVALUATED, "every": 1},
        }

    def _check_more(self, run):
        checks.check_policies(run, self.log, len(self.by_round), self._EVALUATED)
        return {"ladder_moves": checks.check_ladder(run), "policies": len(self.by_round)}


class Flow(Rounds):
    """The same under Prefect, with its temporary server."""

    modules, patches = (*TRAINING, "prefect.flows", "prefect.flow_engine"), ()
    steps = {name: LOADING[name] for name in ("a policy is loaded, after",)}


class Training(Scenario):
    """However often it is killed, it must give the very weights of an unbroken training."""

    modules, steps, samples, longest_wait_s = TRAINING, CHECKPOINTING, False, 1

    def _command(self):
        import torch

        import rollmill
        from support.tiny_models import make_model
        from support.training import settings, stale_rows, write_rows

        data, self._unbroken = self.folder / "data", self.folder / "unbroken"
        write_rows(data / "rows.parquet", stale_rows(make_model(self.folder / "model"), groups=6))
        fields = {"batch_size": 4, "epochs": 2, "checkpoint_every_s": 0, "device": "cpu"}
        named = {f"train.{name}": value for name, value in fields.items()}
        usual = torch.get_num_threads()
        torch.set_num_threads(THREADS)  # as the killed ones have: another count rounds otherwise
        try:
            rollmill.train(data, out=self._unbroken, set=named)
        finally:
            torch.set_num_threads(usual)
        return ["train", data, *settings(**fields)]

    def check(self, run):
        weights = "policies/0001/adapter_model.safetensors"
        same = checks.sha256(run / weights) == checks.sha256(self._unbroken / weights)
        checks.require(same, "the weights are not those of an unbroken training")
        steps = [row["step"] for row in read(run, "metrics") if row["name"] == "loss"]
        checks.require(sorted(steps) == list(range(12)), f"the losses stored are of {steps}")
        same = self._figures(run) == self._figures(self._unbroken)
        checks.require(same, "the figures are not those of an unbroken training")
        checks.require(not (run / "checkpoints").exists(), "checkpoints are left")
        return Counter(policies=1), []

    def _figures(self, run):
        from support.training import steps_of

        stored = ((m["step"], m["name"], m["value"]) for m in read(run, "metrics") if m["step"])
        return steps_of(run), sorted(stored)
