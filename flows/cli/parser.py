"""Puts the commands together."""

import argparse

from rollmill import __version__
from rollmill.flows.cli.flags import (
    check,
    curate,
    export,
    importing,
    publish,
    query,
    report,
    serve,
    stages,
)

_Parser = argparse.ArgumentParser

_EXIT_CODES = """\
start with:
  rollmill run quickstart

exit codes: 0 done, 2 a fault in the input, 3 a budget spent or short of --keep, 1 anything else"""


def build_parser() -> _Parser:
    return _build()[0]


def command_parsers() -> dict[str, _Parser]:
    return _build()[1]


def _build() -> tuple[_Parser, dict[str, _Parser]]:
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

    for module in (stages, query, report, curate, export, importing, publish, check, serve):
        module.add(command)
    return parser, commands.choices
