"""A large file through `--batch`, on the stand-in provider: batches, peak memory and CPU time."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.batch_server import BatchServer

_MAIN = "import sys; from rollmill.flows.cli.main import main; sys.exit(main())"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--bytes", type=int, default=2000, help="of each row's text")
    options, server = parser.parse_args(), BatchServer()
    server.reply = lambda prompt, rng: prompt[:200]
    with tempfile.TemporaryDirectory() as scratch:
        with Path(scratch, "rows.jsonl").open("w") as file:
            for number in range(options.rows):
                print(json.dumps({"text": f"{number} ".ljust(options.bytes, "x")}), file=file)
        command = ["generate", "prompts", "--tasks", "rows.jsonl", "--template", "Sum up: {text}"]
        command += ["--engine", "openai", "--model", server.model, "--base-url", server.url]
        subprocess.run([sys.executable, "-c", _MAIN, *command, "--batch"], cwd=scratch, check=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"{len(server.billed):,} requests billed, in batches of {server.sizes}. "
        f"{used.ru_maxrss / 1024:.0f} MiB, {used.ru_utime + used.ru_stime:.0f} s of CPU."
    )
    server.stop()


if __name__ == "__main__":
    main()
