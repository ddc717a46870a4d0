"""The flags that several commands have."""

import argparse
from collections.abc import Callable
from typing import Any, Protocol

Parser = argparse.ArgumentParser


class NewCommand(Protocol):
    def __call__(self, name: str, summary: str, *examples: str) -> Parser: ...


def add(parser: Parser, *groups: Callable[[Parser], None]) -> None:
    for add_group in groups:
        add_group(parser)


def recipe(parser: Parser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML file, or a built-in name")
    small(parser)
    parser.add_argument("--tasks", metavar="FILE", help="a file, folder, glob or Hub dataset")


def small(parser: Parser) -> None:
    parser.add_argument(
        "--small", action="store_true", help="the recipe's laptop size, on the embedded engine"
    )


def scoring(parser: Parser) -> None:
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


def budgets(parser: Parser) -> None:
    for unit, kind in (("tokens", int), ("dollars", float), ("hours", float)):
        parser.add_argument(
            f"--budget-{unit}", type=kind, metavar="N", help=f"stop when the run has spent N {unit}"
        )


def cluster(parser: Parser) -> None:
    parser.add_argument(
        "--ray", metavar="ADDRESS", help="sample and score on a Ray cluster: HOST:PORT, auto or off"
    )


def as_json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def amounts(parser: Parser) -> None:
    parser.add_argument("--groups", type=int, metavar="N", help="groups to sample (each round)")
    parser.add_argument(
        "--keep", type=int, metavar="N", help="go on until N groups are kept, within --groups"
    )
    parser.add_argument("--group-size", type=int, metavar="G", help="answers to each task")
    parser.add_argument(
        "--screen",
        action="store_true",
        default=None,
        help="stop a group after a few answers if it is unlikely to be kept",
    )


def engine(parser: Parser) -> None:
    parser.add_argument("--level", type=int, metavar="L", help="pin the curriculum to this level")
    parser.add_argument("--engine", choices=["embedded", "vllm", "openai"])
    parser.add_argument(
        "--base-url", action="append", metavar="URL", help="a running server; repeat for several"
    )


def common(parser: Parser) -> None:
    parser.add_argument("--model", help="a Hub name or a folder; for openai, the endpoint's name")
    parser.add_argument(
        "--policy", metavar="DIR", help="a policy to start from, or a run for its newest"
    )
    add(parser, folder, mirror, fields)


def folder(parser: Parser) -> None:
    parser.add_argument(
        "--out", metavar="DIR", help="the run folder; the same one resumes (default: under runs/)"
    )


def mirror(parser: Parser) -> None:
    parser.add_argument(
        "--mirror",
        metavar="URL",
        help="keep a copy here, such as s3://BUCKET/NAME; resume from it if --out is gone",
    )


def fields(parser: Parser) -> None:
    parser.add_argument("--seed", type=int, metavar="N")
    parser.add_argument(
        "--set",
        action=_SetField,
        metavar="a.b=VALUE",
        help="set any recipe field, such as filter.max_pass_rate=0.9; repeatable",
    )


class _SetField(argparse.Action):
    def __call__(
        self, parser: Parser, namespace: argparse.Namespace, text: Any, option: str | None = None
    ) -> None:
        from rollmill.pipeline.errors import InputError
        from rollmill.pipeline.recipe.files import parse_value

        name, equals, value = text.partition("=")
        if not equals or not all(name.split(".")):
            parser.error(f"--set takes FIELD=VALUE, such as sampling.temperature=0.7, not {text!r}")
        try:
            namespace.set = {**(namespace.set or {}), name.strip(): parse_value(value)}
        except InputError as error:
            parser.error(f"--set {name:.60}: {error}")
