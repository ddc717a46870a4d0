"""Failures that are shown as one message, with no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class RollmillError(Exception):
    """Something stopped the work. The message names the cause."""

    exit_code = 1

    def __init__(self, message: str, summary: str = "") -> None:
        super().__init__(message)
        self.summary = summary
        """What was done before it stopped."""


class InputError(RollmillError):
    """The user's input is at fault: a recipe, flag, file, model name, address or key."""

    exit_code = 2


class StoppedEarlyError(InputError):
    """What is stored shows that a setting is wrong. Work in flight is finished and stored first."""


class StoppedShortError(RollmillError):
    """The work ended in good order, but short of what was asked for."""

    exit_code = 3


@contextmanager
def as_input_error(what_failed: str) -> Iterator[None]:
    """For reading users' data, where the network, the Hub and each loader raise their own kinds."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        raise InputError(f"{what_failed}: {cause}") from error
