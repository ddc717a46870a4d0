"""How long a user waits for `--help`, for a query, and for the first request."""

import itertools
import tempfile
import time
from pathlib import Path

import measuring
from instant_server import instant_server
from long_runs import generate, seen_by

from speed.rows import Row, medians


def measure(repeats):
    with tempfile.TemporaryDirectory() as scratch, instant_server() as url:
        folders = (Path(scratch, str(number)) for number in itertools.count())

        def first_request():
            seen_by(url)
            started = time.time()
            measuring.measure(*generate(url, next(folders), 800))
            return seen_by(url)["first"] - started

        def command(*words):
            return lambda: measuring.measure(measuring.ROLLMILL, *words).seconds

        first_request()
        sides = {
            "`--help`": command("--help"),
            "`query`": command("query", Path(scratch, "0"), "pass_rate"),
            "`generate`'s first request": first_request,
        }
        seconds = medians(sides, repeats)
    for (name, ours), limit in zip(seconds.items(), (0.3, 1, 1.5), strict=True):
        yield Row(f"Start-up: {name}", ours, "s", "the limit", limit, 1, lower_is_better=True)
