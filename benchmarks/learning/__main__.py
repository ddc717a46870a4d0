"""What RL teaches: held-out accuracy against rollouts and seconds, for the arms of arms.yaml.

    python -m benchmarks.learning OUT smallest-number/rollmill smallest-number/trl --jobs 2
    python -m benchmarks.learning OUT smallest-number/trl --seeds 11 --set trl.learning_rate=4e-4
    python -m benchmarks.learning OUT --report

An arm that is done is not trained again, only evaluated at any rounds that the table has gained.
Its curve is OUT/TASK/ARM/seed-N.json, with its log and its runs beside it. OUT/TASK/tables.md has
every arm with a result on these seeds, and OUT/TASK/curves.svg is the picture.
"""

import argparse
import os
import sys
from pathlib import Path

from rollmill.flows.display import as_markdown
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.recipe.files import parse_value

from .arms import TABLE, LearningTask, jobs_for, read_table, task_named
from .curves import read_curve
from .jobs import run_jobs
from .picture import draw
from .tables import tables

_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "POLARS_MAX_THREADS", "RAYON_NUM_THREADS")


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.learning",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("out", type=Path, metavar="OUT")
    add("names", nargs="*", metavar="TASK[/ARM]", help="default: the whole table")
    add("--seeds", type=int, nargs="+", default=[1, 2, 3], metavar="N", help="default: 1 2 3")
    add("--jobs", type=int, default=1, metavar="N", help="arms at once, each in a process")
    add("--threads", type=int, default=1, metavar="N", help="of each process; default: 1")
    add("--table", type=Path, default=TABLE, metavar="FILE", help="in place of arms.yaml")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="makes a variant of an arm")
    add("--again", action="store_true", help="replace the results of the arms named")
    add("--report", action="store_true", help="run nothing: only write the tables and the picture")
    add("--against", nargs="+", metavar="ARM", help="the arms that the others are compared with")
    add("--draw", nargs="+", metavar="ARM", help="the arms in the picture")
    add("--draw-cpu", action="store_true", help="CPU seconds in the picture, for a busy machine")
    arguments = parser.parse_intermixed_args(argv)
    if min(arguments.jobs, arguments.threads) < 1:
        parser.error("--jobs and --threads must be at least 1")
    if not all("=" in change for change in arguments.set):
        parser.error("--set takes KEY=VALUE")
    if arguments.again and not arguments.names:
        parser.error("--again needs the names of tasks or arms")
    return arguments


def report(folder: Path, task: LearningTask, arguments: argparse.Namespace) -> None:
    found = [read_curve(path) for n in arguments.seeds for path in folder.glob(f"*/seed-{n}.json")]
    order = {name: place for place, name in enumerate(task.arms)}
    curves = sorted(
        (curve for curve in found if curve and curve.points[-1].scores),
        key=lambda curve: (order.get(curve.arm, len(order)), curve.arm, curve.seed),
    )
    if not curves:
        print(f"{folder.name} has no result on these seeds.", file=sys.stderr)
        return
    text = as_markdown(tables(folder.name, curves, arguments.against or task.against))
    (folder / "tables.md").write_text(f"{text}\n", encoding="utf-8")
    print(f"{text}\n")
    drawn = [curve for curve in curves if curve.arm in (arguments.draw or task.draw)]
    draw(drawn or curves, folder / "curves.svg", cpu=arguments.draw_cpu)


def main(argv: list[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    arguments.seeds = list(dict.fromkeys(arguments.seeds))
    out, is_complete = arguments.out.absolute(), True
    try:
        table = read_table(arguments.table)
        names = arguments.names or list(table)
        if not arguments.report:
            pairs = (change.split("=", 1) for change in arguments.set)
            changes = {key: parse_value(value) for key, value in pairs}
            jobs = jobs_for(table, out, names, arguments.seeds, changes)
            os.environ.update(dict.fromkeys(_THREADS, str(arguments.threads)))
            is_complete = run_jobs(jobs, arguments.jobs, again=arguments.again)
        for name in dict.fromkeys(name.partition("/")[0] for name in names):
            report(out / name, task_named(table, name), arguments)
    except RollmillError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    return int(not is_complete)


if __name__ == "__main__":
    sys.exit(main())
