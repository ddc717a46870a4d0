"""Failures that are shown as one message, with no traceback."""


class RollmillError(Exception):
    """Something stopped the work. The message names the cause."""

    exit_code = 1


class InputError(RollmillError):
    """The user's input is at fault: a recipe, flag, file, model name, address or key."""

    exit_code = 2


class StoppedShortError(RollmillError):
    """The work ended in good order, but short of what was asked for."""

    exit_code = 3

    def __init__(self, message: str, summary: str = "") -> None:
        super().__init__(message)
        self.summary = summary
