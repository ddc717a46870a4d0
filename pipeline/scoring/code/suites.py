"""The three kinds of tests. They hold only text, so that JSON stores any number in them exactly."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter


class StdinSuite(BaseModel):
    """The program reads standard input and prints."""

    kind: Literal["stdin"] = "stdin"
    cases: list[tuple[str, str]] = Field(min_length=1)
    """Input, and expected output."""


class CallSuite(BaseModel):
    """A function, or a method of `Solution`, is called."""

    kind: Literal["call"] = "call"
    function: str
    cases: list[tuple[str, list[str]]] = Field(min_length=1)
    """The JSON array of arguments, and the JSON of each result that counts."""


class PythonSuite(BaseModel):
    """Test code calls the program's functions, as in HumanEval and MBPP."""

    kind: Literal["python"] = "python"
    cases: list[str] = Field(min_length=1)
    names: list[str]
    """What the tests take from the program. `__proxy__("expression")` reaches anything else."""
    setup: str = ""
    """Code that the prompt gave. It runs before the program, and before each test."""
    stub: str = ""
    """The start of a function, for a reply that has only its body."""


Suite = StdinSuite | CallSuite | PythonSuite
_ANY_SUITE: TypeAdapter[Suite] = TypeAdapter(Annotated[Suite, Field(discriminator="kind")])


def suite_from(stored: dict[str, Any]) -> Suite:
    """The inverse of `suite.model_dump(mode="json")`."""
    return _ANY_SUITE.validate_python(stored)
