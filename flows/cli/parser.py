"""The commands, their flags and their help."""

import argparse
from collections.abc import Callable
from typing import Any

from rollmill import __version__

_Parser = argparse.ArgumentParser

_ALGOS = ["grpo", "dpo", "sft"]
_EXIT_CODES = """\
start with:
  rollmill run quickstart

exit codes: 0 done, 2 a fault in the input, 3 short of --keep, 1 anything else"""


def build_parser() -> _Parser:
    parser = _Parser(
        prog="rollmill",
        description="Turn a language model and a set of tasks into training data, and that data "
        "into a better model.",
        epilog=_EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"rollmill {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")

    def command(name: str, summary: str, *examples: str) -> _Parser:
        return commands.add_parser(
            name,
            help=summary,
            description=summary[0].upper() + summary[1:] + ".",
            epilog="examples:\n" + "\n".join(f"  rollmill {name} {e}".rstrip() for e in examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # an abbreviation would break when a later flag shares it
        )

    run = command(
        "run",
        "generate, train and evaluate, round after round",
        "quickstart",
        "letter-counting --rounds 100 --out runs/letters",
        "philosophy --algo dpo",
    )
    _add(run, _recipe, _amounts, _engine, _scoring, _common)
    run.add_argument("--rounds", type=int, metavar="N", help="rounds, besides a warm start")
    run.add_argument("--algo", choices=_ALGOS, help="default: the recipe's")
    run.add_argument(
        "--max-staleness",
        type=int,
        metavar="N",
        help="sample up to N rounds ahead of the trainer; 0: one after the other",
    )
    run.add_argument("--no-train", action="store_true", default=None, help="only sample and score")

    generate = command(
        "generate",
        "sample, score, filter and store groups of answers",
        "letter-counting --small --groups 50",
        "letter-counting --base-url http://localhost:8000/v1 --keep 1000",
        "letter-counting --engine openai --model gpt-4.1-mini --level 5 --groups 20",
    )
    _add(generate, _recipe, _amounts, _engine, _scoring, _common)

    train = command(
        "train",
        "train a policy on stored rollouts",
        "runs/letters --algo grpo",
        "runs/teacher --algo sft --model HuggingFaceTB/SmolLM2-135M-Instruct",
        "hf://datasets/OWNER/NAME --algo dpo --set 'train.devices=[0, 1]'",
    )
    train.add_argument(
        "runs", nargs="+", metavar="RUN", help="a run folder, or hf://datasets/OWNER/NAME"
    )
    train.add_argument("--algo", choices=_ALGOS, help="default: the first run's")
    _add(train, _common)

    merge = command("merge", "write a policy as a plain model", "runs/trained --out models/mine")
    merge.add_argument("policy", metavar="POLICY", help="a policy folder, or a run for its newest")
    merge.add_argument("--out", metavar="DIR", help="a new folder (default: under runs/)")
    merge.add_argument("--model", help="the base model, if it is not where the policy says")
    merge.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        default="float32",
        help="default: float32, as 16 bits round part of a small update away",
    )

    evaluate = command(
        "evaluate",
        "measure a model or a policy on held-out tasks",
        "quickstart --policy runs/first/policies/0002",
        "letter-counting --set evaluation.file=tasks.csv --json",
    )
    _add(evaluate, _recipe, _engine, _scoring, _common, _json)
    evaluate.add_argument(
        "--against", metavar="POLICY", help="compare, task by task, with this policy or `base`"
    )
    evaluate.add_argument(
        "--samples", type=int, metavar="K", help="answers to each task, for pass@k (default: 1)"
    )

    score = command(
        "score",
        "grade completions that were made elsewhere",
        "math --tasks answers.jsonl",
        "philosophy --tasks answers.csv --judge-url http://localhost:8000/v1 --judge-model NAME",
    )
    _add(score, _recipe, _scoring, _folder, _fields)

    rescore = command(
        "rescore",
        "apply a new scorer or filter to a run's samples, in a new run",
        "runs/letters --set filter.max_pass_rate=0.95",
        "runs/essays --recipe stricter.yaml",
    )
    rescore.add_argument("runs", nargs=1, metavar="RUN", help="a run folder")
    rescore.add_argument("--recipe", help="take env, judge and filter from this recipe")
    _add(rescore, _small, _scoring, _folder, _fields)

    validate = command(
        "validate", "check an environment without a model", "mine.yaml", "math --tasks sums.csv"
    )
    _add(validate, _recipe, _scoring, _fields)

    calibrate = command(
        "calibrate",
        "measure a judge against labelled pairs",
        "philosophy --small --labels pairs.jsonl",
    )
    calibrate.add_argument("--labels", required=True, metavar="FILE", help="the labelled pairs")
    _add(calibrate, _recipe, _scoring, _folder, _fields, _json)

    query = command(
        "query",
        "ask a run a named question, or any SQL",
        "runs/first",
        "runs/first pass_rate",
        "runs/first 'SELECT level, avg(reward) FROM rollouts GROUP BY ALL' --format csv",
    )
    query.add_argument("run", metavar="RUN", help="a run folder")
    query.add_argument(
        "query",
        nargs="?",
        metavar="NAME|SQL",
        help="SQL over rollouts, tasks, evals, judgements and metrics; left out: list the names",
    )
    query.add_argument("--format", choices=["table", "csv", "json"], default="table")

    serve = command("serve", "serve the Prefect deployments, beside `prefect server start`", "")
    serve.add_argument(
        "--limit", type=int, default=1, metavar="N", help="flow runs at a time (default: 1)"
    )
    return parser


def _add(parser: _Parser, *groups: Callable[[_Parser], None]) -> None:
    for add_group in groups:
        add_group(parser)


def _recipe(parser: _Parser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML file, or a built-in name")
    _small(parser)
    parser.add_argument("--tasks", metavar="FILE", help="a file, folder, glob or Hub dataset")


def _small(parser: _Parser) -> None:
    parser.add_argument(
        "--small", action="store_true", help="the recipe's laptop size, on the embedded engine"
    )


def _scoring(parser: _Parser) -> None:
    parser.add_argument(
        "--judge-url", action="append", metavar="URL", help="a chat endpoint for the judge"
    )
    parser.add_argument("--judge-model", metavar="MODEL", help="the judge's model")
    parser.add_argument(
        "--run-code-without-sandbox",
        action="store_true",
        default=None,
        help="let the model's programs reach your files and network",
    )


def _json(parser: _Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def _amounts(parser: _Parser) -> None:
    parser.add_argument("--groups", type=int, metavar="N", help="groups to sample (each round)")
    parser.add_argument(
        "--keep", type=int, metavar="N", help="go on until N groups are kept, within --groups"
    )
    parser.add_argument("--group-size", type=int, metavar="G", help="answers to each task")


def _engine(parser: _Parser) -> None:
    parser.add_argument("--level", type=int, metavar="L", help="pin the curriculum to this level")
    parser.add_argument("--engine", choices=["embedded", "vllm", "openai"])
    parser.add_argument(
        "--base-url", action="append", metavar="URL", help="a running server; repeat for several"
    )


def _common(parser: _Parser) -> None:
    parser.add_argument("--model", help="a Hub name or a folder; for openai, the endpoint's name")
    parser.add_argument(
        "--policy", metavar="DIR", help="a policy to start from, or a run for its newest"
    )
    _add(parser, _folder, _fields)


def _folder(parser: _Parser) -> None:
    parser.add_argument(
        "--out", metavar="DIR", help="the run folder; the same one resumes (default: under runs/)"
    )


def _fields(parser: _Parser) -> None:
    parser.add_argument("--seed", type=int, metavar="N")
    parser.add_argument(
        "--set",
        action=_SetField,
        metavar="a.b=VALUE",
        help="set any recipe field, such as filter.max_pass_rate=0.9; repeatable",
    )


class _SetField(argparse.Action):
    def __call__(
        self, parser: _Parser, namespace: argparse.Namespace, text: Any, option: str | None = None
    ) -> None:
        from rollmill.pipeline.recipe.files import parse_value

        name, equals, value = text.partition("=")
        if not equals or not all(name.split(".")):
            parser.error(f"--set takes FIELD=VALUE, such as sampling.temperature=0.7, not {text!r}")
        namespace.set = {**(namespace.set or {}), name.strip(): parse_value(value)}
