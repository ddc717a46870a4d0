"""Two jobs, by rollmill and by Bespoke Curator on one scripted server: lines, time, memory, kills.

What each side's user writes is in jobs/. Curator's check of an answer there is a search for the
boxed gold, and it writes one Parquet file, which is less work than rollmill's verifier and dataset.
Both may have 64 requests in flight, and Curator's cache is on. It needs scripts/install-peers.
"""

import argparse
import asyncio
import contextlib
import csv
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import pyarrow.parquet as pq
from aiohttp import web

HERE = Path(__file__).resolve().parent
JOBS = HERE / "jobs"
WRITTEN = {
    ("distil", "rollmill"): ["distil.sh"],
    ("distil", "curator"): ["distil.py"],
    ("extract", "rollmill"): ["extract.sh", "order.py"],
    ("extract", "curator"): ["extract.py", "order.py"],
}
LONGEST_S = 300
PROBE = "Jason is"  # Curator's test of structured output, which is not counted against it


class Server:
    """It counts a request as paid when it arrives, as a provider would."""

    def reset(self, latency_s):
        """A reply takes from half of it to one and a half times it."""
        self.latency_s, self.rng = latency_s, random.Random(0)
        self.paid = self.in_flight = self.in_flight_at_kill = 0
        self.on_request = None

    async def chat(self, request):
        body = await request.json()
        if not body["messages"]:  # Curator's probe for rate limits
            raise web.HTTPBadRequest
        prompt = body["messages"][-1]["content"]
        self.paid += not prompt.startswith(PROBE)
        self.in_flight += 1
        if self.on_request:
            self.on_request()
        await asyncio.sleep(self.latency_s * self.rng.uniform(0.5, 1.5))
        self.in_flight -= 1
        texts = [reply(prompt, n) for n in range(body.get("n") or 1)]
        choices = [
            {"index": n, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
            for n, text in enumerate(texts)
        ]
        usage = {"prompt_tokens": 100, "completion_tokens": 100, "total_tokens": 200}
        head = {"id": "chat", "object": "chat.completion", "created": 0, "model": body["model"]}
        return web.json_response(head | {"choices": choices, "usage": usage})


def reply(prompt, number):
    if prompt.startswith(PROBE):
        return '{"name": "Jason", "age": 25}'
    if found := re.search(r"Send (\d+) of (\w+)", prompt):
        return json.dumps({"item": found[2], "quantity": int(found[1]), "urgent": False})
    first, second = map(int, re.search(r"What is (\d+) \+ (\d+)", prompt).groups())
    is_wrong = first % 5 == 0 or (first + number) % 2
    steps = " ".join(f"Step {step} carries {first + step}." for step in range(20 + number))
    return f"{steps} So the sum is \\boxed{{{first + second + is_wrong}}}."


def write_inputs(job, rows, folder):
    """Returns what the result must hold, each once."""
    rng = random.Random(0)

    def words(count):
        return " ".join(f"w{rng.randrange(50_000)}" for _ in range(count))

    def write(name, header, lines):
        with (folder / name).open("w", newline="") as file:
            csv.writer(file).writerows([header, *lines])

    if job == "extract":
        orders = ((n, f"Send {n % 9} of item{n}. {words(150)}") for n in range(rows))
        write("orders.csv", ["order_id", "text"], orders)
        return Counter((n, f"item{n}", n % 9) for n in range(rows))
    distinct = [(f"{words(20)}. What is {n} + 7?", n + 7) for n in range(rows - rows // 20)]
    write("problems.csv", ["question", "answer"], distinct + distinct[: rows // 20])
    write("test-set.csv", ["question", "answer"], distinct[1::50])
    return Counter(n for n in range(len(distinct)) if n % 5 and n % 50 != 1)


def read_result(job, folder):
    if job == "extract":
        table = pq.read_table(folder / "result.parquet").to_pylist()
        return Counter((int(row["order_id"]), row["item"], row["quantity"]) for row in table)
    files = [*folder.glob("result.parquet"), *folder.glob("result/sft/*.parquet")]
    rows = (str(row) for file in files for row in pq.read_table(file).to_pylist())
    found = (re.search(r"What is (\d+) \+ 7.*boxed\{(\d+)\}", row) for row in rows)
    return Counter(int(own[1]) if int(own[1]) + 7 == int(own[2]) else "wrong" for own in found)


def lines_written(job, side):
    lines = (line for name in WRITTEN[job, side] for line in (JOBS / name).read_text().split("\n"))
    return sum(bool(line.strip()) and "import SERVER" not in line for line in lines)


def variables(url, folder, curator):
    sys.path.append(str(HERE / "speed/peers"))
    from launch import OFFLINE

    tokenizers = next(curator.glob("lib/*/site-packages/litellm/litellm_core_utils/tokenizers"))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    own = {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none", "TIKTOKEN_CACHE_DIR": str(tokenizers)}
    return (
        os.environ | OFFLINE | own | {"PATH": path, "HOME": str(folder), "HF_HOME": f"{folder}/hf"}
    )


async def start(command, folder, env, server, kill_at=None):
    """Its seconds, and the most MiB that its processes held together."""
    started, peak = time.monotonic(), 0
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=env, stdout=log, stderr=log, start_new_session=True
        )

    def kill():
        server.in_flight_at_kill = server.in_flight
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    server.on_request = lambda: server.paid == kill_at and kill()
    try:
        while process.poll() is None and time.monotonic() - started < LONGEST_S:
            with contextlib.suppress(psutil.Error):
                tree = [top := psutil.Process(process.pid), *top.children(recursive=True)]
                peak = max(peak, sum(own.memory_info().rss for own in tree))
            await asyncio.sleep(0.1)
    finally:
        if process.poll() is None:
            kill()
    if process.wait() != (-signal.SIGKILL if kill_at else 0):
        sys.exit(
            f"{command} ended with {process.returncode}:\n{(folder / 'log').read_text()[-3000:]}"
        )
    return time.monotonic() - started, peak / 2**20


async def run_job(job, side, rows, server, url, curator, kill_at=None):
    """To its end, with its result checked. Gives the last start's seconds and MiB."""
    script = WRITTEN[job, side][0]
    command = ["sh", "-e", script] if side == "rollmill" else [str(curator / "bin/python"), script]
    with tempfile.TemporaryDirectory() as name:
        shutil.copytree(JOBS, folder := Path(name), dirs_exist_ok=True)
        expected, env = write_inputs(job, rows, folder), variables(url, folder, curator)
        if kill_at:
            await start(command, folder, env, server, kill_at)
        cost = await start(command, folder, env, server)
        if read_result(job, folder) != expected:
            sys.exit(f"{side}'s result of {job} is wrong{' after a kill' * bool(kill_at)}.")
    return cost


async def measure(job, side, server, url, options):
    curator, rows = options.curator.resolve(), getattr(options, job)
    server.reset(options.latency)
    seconds, peak = await run_job(job, side, rows, server, url, curator)
    server.reset(options.kill_latency)
    rows = options.kill_rows
    await run_job(job, side, rows, server, url, curator, kill_at=rows // 2)
    again = server.paid - rows, server.in_flight_at_kill
    return lines_written(job, side), f"{seconds:.1f}", f"{peak:.0f}", *again


async def main(options):
    server, app = Server(), web.Application()
    app.router.add_post("/v1/chat/completions", server.chat)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    print("| Job | By | Lines | Seconds | Peak MiB | Paid again after a kill | In flight then |")
    print("|---" * 7 + "|")
    try:
        for job, side in WRITTEN:
            figures = await measure(job, side, server, url, options)
            print("|", " | ".join(map(str, (job, side, *figures))), "|", flush=True)
    finally:
        await runner.cleanup()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--distil", type=int, default=2000, help="problems; each gets 4 replies")
    parser.add_argument("--extract", type=int, default=5000, help="rows of 1 kB")
    parser.add_argument("--latency", type=float, default=0.05, help="seconds, in the timed runs")
    parser.add_argument("--kill-rows", type=int, default=400, help="of the runs killed halfway")
    parser.add_argument("--kill-latency", type=float, default=1, help="so both have 64 in flight")
    parser.add_argument("--curator", type=Path, default=HERE.parent / ".venv-peers/curator")
    if not ((options := parser.parse_args()).curator / "bin/python").exists():
        sys.exit(f"{options.curator} holds no Python: run scripts/install-peers.")
    asyncio.run(main(options))
