"""Ten rounds of `rollmill run` at staleness 0 and 1, with a sampler and a trainer of equal speed.

Those two are scripted. The Prefect flow, the HTTP client, scoring and the store are real.
"""

import argparse
import asyncio
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from rollmill.flows.cli.main import main as rollmill
from rollmill.pipeline.run import train
from rollmill.pipeline.run.rounds import Rounds
from support.scripted_server import ScriptedServer
from support.tiny_models import make_model, make_tokenizer

ROUNDS, GROUPS = 10, 32


def time_rounds(model: Path, out: Path, staleness: int, stage_s: float) -> float:
    """From the start of the first round to the end of the last training."""
    server, one_at_a_time, moments = ScriptedServer(model, make_tokenizer()), asyncio.Lock(), []

    async def take_a_share_of_the_stage(request, body):
        async with one_at_a_time:  # so that more requests in flight cannot make it faster
            await asyncio.sleep(stage_s / GROUPS)

    def scripted_trainer(job, report, logs, cache):
        time.sleep(stage_s)
        version = job.start.version + 1
        record = {"version": version, "policy_id": str(version), "round": job.round}
        record |= {"algo": "grpo", "seconds": stage_s, "steps": [{"rollouts": GROUPS * 16}]}
        job.policy_folder.mkdir(parents=True)
        (job.policy_folder / "adapter_config.json").write_text('{"r": 16}')
        (job.policy_folder / "policy.json").write_text(json.dumps(record))
        moments.append(time.monotonic())

    def timed_generate(plan, number, generate=Rounds.generate):
        moments.append(time.monotonic())
        return generate(plan, number)

    server.intercept = take_a_share_of_the_stage
    command = ["run", "letter-counting", "--model", model, "--base-url", server.url, "--out", out]
    command += ["--rounds", ROUNDS, "--groups", GROUPS, "--max-staleness", staleness]
    try:
        with (
            mock.patch.object(train, "launch", scripted_trainer),
            mock.patch.object(Rounds, "generate", timed_generate),
        ):
            if code := rollmill([*map(str, command), "--set", "evaluation.tasks=1"]):
                sys.exit(code)
    finally:
        server.stop()
    return moments[-1] - moments[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage-seconds", type=float, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    times: dict[int, list[float]] = {0: [], 1: []}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PREFECT_HOME"] = scratch
        model = make_model(Path(scratch, "model"))
        for repeat in range(options.repeats):
            for staleness, own in times.items():
                out = Path(scratch, f"run-{repeat}-{staleness}")
                own.append(time_rounds(model, out, staleness, options.stage_seconds))
    medians = [statistics.median(own) for own in times.values()]
    for staleness, own in times.items():
        print(f"staleness {staleness}: {', '.join(f'{seconds:.1f}' for seconds in own)} s")
    ceiling = 2 * ROUNDS / (ROUNDS + 1)
    print(f"ratio of medians: {medians[0] / medians[1]:.2f} (with no overhead: {ceiling:.2f})")


if __name__ == "__main__":
    main()
