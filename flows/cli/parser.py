"""Builds the command line from the commands' options models, with Click."""

import functools
import inspect
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import click

from rollmill.flows.commands import COMMANDS
from rollmill.flows.options import Command, Option, options_of
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.version import __version__

_ABOUT = (
    "Turn a language model and a set of tasks into training data, and that data into a better "
    "model."
)
# Click does not rewrap a paragraph that starts with \b.
_EPILOG = """\
\b
Start with:
  rollmill run smallest-number

Exit codes: 0 done, 2 a fault in the input, 3 a budget spent or short of --keep, 1 anything else."""
_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
_FLAG = re.compile(r"-[-A-Za-z]\S*")
_SQL_COMMENT = re.compile(r"--[^=]*\s")


@dataclass(frozen=True)
class CommandLine:
    options: Command
    as_json: bool


def parse(arguments: Sequence[str] | None) -> CommandLine | int:
    """An exit code, if the help or the version was printed instead."""
    group = _group(tuple(COMMANDS))
    try:
        parsed: CommandLine | int = group.main(arguments, "rollmill", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.UsageError as error:
        message = " ".join(error.format_message().split())
        message += "" if message.endswith((".", "?", "?)")) else "."
        hint = f" See `{error.ctx.command_path} --help`." if error.ctx else ""
        raise InputError(message + hint) from None
    except click.Abort:
        raise KeyboardInterrupt from None
    return parsed


@functools.cache
def _group(names: tuple[str, ...]) -> click.Group:
    commands = [_ClickCommand(COMMANDS[name]) for name in names]
    group = _ClickGroup(commands=commands, help=_ABOUT, epilog=_EPILOG, context_settings=_SETTINGS)
    click.version_option(__version__, message="rollmill %(version)s")(group)
    return group


class _ClickGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in our order, not by name


class _ClickCommand(click.Command):
    def __init__(self, model: type[Command]) -> None:
        self._model, about = model, inspect.getdoc(model) or ""
        parameters = [_parameter(option) for option in options_of(model)]
        if model.has_json:
            about_json = "print the figures as JSON"
            parameters.append(click.Option(["--json"], is_flag=True, help=about_json))
        examples = (f"  rollmill {model.command} {own}".rstrip() for own in model.examples)
        super().__init__(
            model.command,
            params=parameters,
            help=about,
            short_help=about.partition("\n")[0],
            epilog="\n".join(["\b", "Examples:", *examples]),
        )

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Click would take `--json` for a folder in `--out $UNSET --json`, and SQL for a flag."""
        options = [own for own in options_of(self._model) if not own.positional]
        take_values = {own.flag for own in options if own.type is not bool}
        for place, (before, word) in enumerate(itertools.pairwise(["", *args])):
            if before == "--":
                break
            if before in take_values and _FLAG.fullmatch(word):
                ctx.fail(f"Option '{before}' requires an argument.")
            if before not in take_values and _SQL_COMMENT.match(word):
                args[place] = f" {word}"
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> CommandLine:
        as_json = ctx.params.pop("json", False)
        return CommandLine(self._model.parse(**ctx.params), as_json)


def _parameter(option: Option) -> click.Parameter:
    if option.positional:
        count = -1 if option.repeats else 1
        return click.Argument(
            [option.name], option.required, option.help, metavar=option.metavar, nargs=count
        )
    if option.type is bool:
        return click.Option([option.flag], is_flag=True, default=option.default, help=option.help)
    repeats = option.repeats or option.is_map
    kind = option.type if option.type in (int, float) else str
    default: dict[str, Any] = {} if option.required else {"default": option.default}
    return click.Option(
        [option.flag],
        type=click.Choice(option.choices) if option.choices else kind,
        multiple=repeats,
        required=option.required,
        callback=_as_map if option.is_map else None,
        metavar=option.metavar,
        help=option.help + "; repeatable" * repeats,
        show_default=True,
        **default,
    )


def _as_map(ctx: click.Context, flag: click.Parameter, texts: Sequence[str] | None) -> Any:
    fields = {}
    for text in texts or ():
        from rollmill.pipeline.recipe.files import parse_value

        name, equals, value = text.partition("=")
        if not equals or not all(name.split(".")):
            form = "FIELD=VALUE, such as sampling.temperature=0.7"
            ctx.fail(
                f"{flag.opts[0]} takes {form if flag.name == 'set' else flag.metavar}, not {text!r}"
            )
        try:
            fields[name.strip()] = parse_value(value)
        except InputError as error:
            ctx.fail(f"{flag.opts[0]} {name:.60}: {error}")
    return fields or None
