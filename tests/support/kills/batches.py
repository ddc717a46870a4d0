"""Runs through the batch API, on a provider that often fails. No kill may cost a request there."""

import json
import random
from collections import Counter

from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.query import query_table
from support.batch_server import BatchServer
from support.kills import checks
from support.kills.launcher import SAMPLING
from support.kills.scenarios import Scenario
from support.kills.servers import serial_of
from support.kills.steps import BATCHING, SCORING
from support.runs import read
from support.scripted_server import error

_PRICE = {"input": 2, "output": 2}


class Batches(Scenario):
    """A file's rows. Batches expire, requests fail, and calls that took effect answer 502."""

    modules = (*SAMPLING, "rollmill.pipeline.engines.batch.engine")
    patches, steps = ("support.kills.parent:hurry_batches",), {}
    by_round, group_size, longest_wait_s = [300], 1, 1.5

    def _recipe(self):
        rows = self.folder / "rows.jsonl"
        lines = (json.dumps({"prompt": f"row {number}"}) for number in range(self.by_round[0]))
        rows.write_text("\n".join(lines))
        policy = self._provider(lambda prompt, rng: f"re {prompt}")
        return {"extends": "prompts", "env": {"tasks": str(rows)}, "policy": policy, "batch": True}

    def _provider(self, say):
        server, chance = BatchServer(), random.Random(self._seed)

        def count(route):
            self.log.requests += 1

        def lose_answer(route):
            is_lost = route in ("upload", "create", "delete") and chance.random() < 0.1
            return error(502, "bad gateway") if is_lost else None

        server.reply = lambda prompt, rng: f"№{next(self.log.serials)} {say(prompt, rng)}"
        server.before, server.after, server.unlisted_for = count, lose_answer, 1
        server.holds = lambda batch: chance.random() < 0.6
        server.finishes = lambda batch: chance.choice([1, 1, 1, 0.7])
        server.fails = lambda body: (500, "busy") if chance.random() < 0.03 else None
        self._servers.append(server)
        where = {"engine": "openai", "model": server.model, "base_url": server.url}
        limits = {"max_requests": 40, "in_flight": 120, "tries": 20}
        return where | {"price": _PRICE, "batch_api": limits}

    def check(self, run):
        groups = checks.check_groups(run, self.by_round, self.group_size)
        rows = read(run)
        checks.require({row["status"] for row in rows} == {"ok"}, "a row has no reply")
        billed = [reply for server in self._servers for _, reply in server.billed]
        said = [own["message"]["content"] for reply in billed for own in reply["choices"]]
        stored = [row["completion"] for row in rows]
        stored += [row["reply"] for row in read(run, "judgements")]
        is_same = sorted(map(serial_of, said)) == sorted(map(serial_of, stored))
        checks.require(is_same, f"{len(said)} replies were billed, and {len(stored)} stored")
        for server in self._servers:
            checks.require(not server.billed_twice(), "a request was billed twice")
            checks.require(not server.files, "files are left at the provider")
            states = {batch["status"] for batch in server.batches}
            checks.require(states <= {"completed", "expired"}, "a batch is left running")
        checks.require(not (run / "batches").exists(), "the record of batches is left")
        self._check_more(run)

        [spent] = query_table([RunFolder.existing(run)], "spending").to_pylist()
        tokens = sum(sum(reply["usage"].values()) for reply in billed)
        tests = sum(30 + 10 * own.get("n", 1) for server in self._servers for own in server.bodies)
        is_counted = tokens < spent["tokens"] <= tokens + tests
        checks.require(is_counted, f"spending is {spent['tokens']}, and batches billed {tokens}")
        counted = Counter(groups=groups, answers=len(said), tokens=tokens + tests)
        counted.update(uncounted_tokens=tokens + tests - spent["tokens"])
        for server in self._servers:
            counted.update(batches=len(server.batches), plain_requests=len(server.bodies))
            for seen in (server.billed, server.batches, server.bodies):
                seen.clear()
        return counted, []

    def _check_more(self, run):
        is_own = (
            row["completion"].endswith(f"re {row['prompt'][0]['content']}") for row in read(run)
        )
        checks.require(all(is_own), "a row has another row's reply")


class JudgedBatches(Batches):
    """Policy and judge, killed at each step of a batch."""

    steps, by_round, group_size = BATCHING | SCORING, [30], 3

    def _recipe(self):
        policy = self._provider(lambda prompt, rng: "Because.")
        judge = self._provider(lambda prompt, rng: rf"\boxed{{{rng.choice('AB')}}}")
        return {"extends": "philosophy", "policy": policy, "judge": judge, "batch": True}

    def _check_more(self, run):
        count = len(read(run, "judgements"))
        checks.require(count == self.by_round[0] * 3 * 2, f"there are {count} judgements")
