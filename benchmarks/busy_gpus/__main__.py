"""Throughput, kept tokens an hour, and the tokens that a kill loses, on simulated GPUs."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests"))

from support.simulated_vllm.hardware import CARDS  # noqa: E402

from . import fixed_concurrency  # noqa: E402

# In caches full of generated tokens. The longest reply has ended by the first.
FIRST_MEASURED = 4
PARTS = ("h100", "4090", "training", "one-gpu")
HEADS = {
    "sampling": "Card | Code | Tokens/s | Best fixed (replies) | Share | Computed again"
    " | Preemptions | Lost by a kill | Driver's CPU",
    "training": "GPUs | Code and layout | Samplers, trainers | Kept tokens an hour | Tokens/s"
    " | Samplers busy | Trainer busy | Computed again | For a new policy | Too stale"
    " | Mean kept reply | Driver's CPU",
}


def in_a_process(options, folder, checkout, card, gpus, fields, method, *arguments):
    setting = {"folder": folder, "checkout": str(checkout), "card": card, "gpus": gpus}
    setting |= {"speedup": options.speedup, "fields": {"seed": options.seed} | fields}
    if checkout == ROOT:
        setting["fields"] |= {key: json.loads(value) for key, value in options.set}
    path = os.pathsep.join(map(str, (checkout, ROOT / "benchmarks", ROOT / "tests")))
    command = [
        sys.executable,
        "-P",
        "-m",
        "busy_gpus.case",
        json.dumps([setting, method, arguments]),
    ]
    figures, log = Path(folder, "figures.json"), Path(folder, f"{method}.log")
    figures.unlink(missing_ok=True)
    with log.open("w") as output:
        env = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
        subprocess.run(command, env=env, stdout=output, stderr=output, timeout=options.timeout)
    if not figures.exists():
        raise RuntimeError(f"A run of {checkout} ended early:\n{log.read_text()[-3000:]}")
    return json.loads(figures.read_text(), object_hook=Counter)


def sampling_row(options, card, name, checkout, folder):
    run = partial(in_a_process, options, folder, checkout, card, 1)
    first = FIRST_MEASURED * CARDS[card].cache_tokens()
    last = first + options.tokens
    killed = run({"keep": None, "groups": 100_000}, "sample", first, last)
    window, replies, at_kill = killed["window"], killed["replies"], killed["at_kill"]
    lost = ""
    if card == "h100":
        # A few more than were begun, as groups need not reach the server in their order.
        resumed = run({"keep": None, "groups": len({own[0] for own in replies}) + 2}, "resume")
        unstored = at_kill["generated"] + resumed["generated"] - resumed["stored"]
        lost = f"{unstored / (at_kill['generated'] - at_kill['delivered']):.1%}"
    best, concurrency = fixed_concurrency.best(CARDS[card], replies, first, last)
    rate = window["generated"] / window["seconds"]
    return "sampling", [
        *(card, name, f"{rate:,.0f}", f"{best:,.0f} ({concurrency})", f"{rate / best:.1%}"),
        *(f"{window['again'] / window['generated']:.1%}", f"{window['preemptions']:,}"),
        lost,
        f"{window['cpu_s'] / window['seconds']:.0%}",
    ]


def training_row(options, gpus, name, checkout, fields, folder):
    rounds = options.rounds if gpus > 1 else max(1, options.rounds // 2)
    own = (options, folder, checkout, "h100", gpus, {"keep": options.keep} | fields)
    figures = in_a_process(*own, "train", rounds, options.train_rate)
    window, seconds = figures["window"], figures["window"]["seconds"]
    return "training", [
        *(gpus, name, f"{figures['samplers']}, {figures['trainers']}"),
        f"{window['kept_tokens'] / seconds * 3600 / 1e6:.1f} M",
        f"{window['generated'] / seconds:,.0f}",
        f"{window['busy_s'] / seconds / figures['samplers']:.1%}",
        f"{window['training_s'] / seconds:.0%}",
        f"{window['again'] / window['generated']:.1%}",
        f"{window['policy'] / window['generated']:.1%}",
        f"{window['stale_tokens'] / window['generated']:.1%}",
        f"{window['kept_tokens'] / window['kept_replies']:,.0f}",
        f"{window['cpu_s'] / seconds:.0%}",
    ]


def cases(options):
    checkouts = {"this": ROOT} if options.this else {}
    checkouts |= {"other": options.against.resolve()} if options.against else {}
    ids = [str(index) for index in range(options.gpus)]
    trainers = max(1, options.gpus // 4)
    by_hand = {
        "all in turns": {"policy.server.gpus": ids, "train.devices": ids, "max_staleness": 0},
        "overlapping": {"policy.server.gpus": ids[:-trainers], "train.devices": ids[-trainers:]},
    }
    for name, checkout in checkouts.items():
        if "training" in options.only:
            yield partial(training_row, options, options.gpus, f"{name}, defaults", checkout, {})
            for layout, fields in by_hand.items() if name == "other" else ():
                yield partial(
                    training_row, options, len(ids), f"{name}, {layout}", checkout, fields
                )
        if "one-gpu" in options.only:
            yield partial(training_row, options, 1, f"{name}, defaults", checkout, {})
        for card in filter(options.only.__contains__, CARDS):
            yield partial(sampling_row, options, card, name, checkout)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.busy_gpus", description=__doc__)
    add = parser.add_argument
    add("--against", type=Path, help="another checkout of rollmill, to measure too")
    add("--this", action=argparse.BooleanOptionalAction, default=True, help="measure this one")
    add("--only", nargs="+", choices=PARTS, default=PARTS)
    add("--gpus", type=int, default=4)
    add("--keep", type=int, default=32, help="groups kept in a round")
    add("--rounds", type=int, default=16, help="measured after the first; half as many on one GPU")
    add("--tokens", type=int, default=3_000_000, help="measured on each card")
    add("--train-rate", type=float, default=9000, help="the trainer's tokens a second on each GPU")
    add("--speedup", type=float, default=200, help="how much faster waits pass, at most")
    add("--seed", type=int, default=0)
    add(
        "--set",
        action="append",
        default=[],
        type=lambda own: own.split("=", 1),
        metavar="KEY=JSON",
        help="a recipe key, for this checkout",
    )
    add("--jobs", type=int, default=2)
    add("--timeout", type=float, default=3600, help="real seconds for each run")
    add("--out", type=Path, help="keeps the runs and their logs here; the path must be short")
    options = parser.parse_args()
    if options.against and not (options.against / "rollmill").is_dir():
        parser.error(f"{options.against} is no checkout of rollmill")

    def measure(case):
        table, row = case(tempfile.mkdtemp(dir=folder, prefix=""))
        print(*row, sep=" | ", file=sys.stderr, flush=True)
        return table, row

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        (folder := Path(options.out or scratch).absolute()).mkdir(parents=True, exist_ok=True)
        rows = [*pool.map(measure, cases(options))]
    for table, head in HEADS.items():
        if own := sorted((row for kind, row in rows if kind == table), key=lambda row: row[0]):
            print(f"\n| {head} |\n|{'---|' * len(own[0])}")
            print(*(f"| {' | '.join(map(str, row))} |" for row in own), sep="\n")


if __name__ == "__main__":
    main()
