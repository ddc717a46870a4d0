"""The base of every part of a recipe."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    Tag,
    model_serializer,
    model_validator,
)

from rollmill.pipeline.recipe.secrets import VARIABLE, refuse_secrets_in_args

Share = Annotated[float, Field(ge=0, le=1)]
_SCRIPTS = (".py", ".js", ".mjs", ".ts", ".sh")


class RecipeSection(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class RewardTerm(RecipeSection):
    function: str | None = None
    """`FILE.py:NAME`, `package.module:NAME`, `exact_match`, `normalized_match` or `math`."""
    rubric: str | None = Field(default=None, pattern=r"\S")
    """In place of a function: what the judge is asked, with `{name}` for a column; or a `.txt` or
    `.md` file of it."""
    top: PositiveInt | None = None
    """The judge gives a mark from 0 to this. Default: it says pass or fail."""
    fallback: str | None = Field(default=None, pattern=r"\S")
    """A rubric for the completions that the function does not pass. One that the judge passes gets
    the function's full mark."""
    weight: float = 1.0
    """Multiplies the value."""
    full_mark: PositiveFloat | None = None
    """In `env.rewards`, the value for a correct answer. Default: the one value of 1 or more that
    the function returns, and 0.8 passes."""
    name: str | None = Field(default=None, min_length=1)
    """Its name in `reward_parts`. Default: the function's, or `judge`."""
    kwargs: dict[str, JsonValue] = {}
    """Constant arguments for the function, as verl's `reward_kwargs`."""
    conversational: bool | None = None
    """For TRL's signature: prompts and completions are lists of messages, and not text. Default:
    as the file's prompts are."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if (self.function is None) == (self.rubric is None):
            raise ValueError("a reward has either a `function` or a `rubric`")
        if self.function is not None and self.top is not None:
            raise ValueError("`top` is for a rubric; a function's scale is its `full_mark`")
        for name in ("fallback", "full_mark", "kwargs", "conversational"):
            if self.rubric is not None and getattr(self, name):
                raise ValueError(f"`{name}` is for a function; a rubric takes `top` and `weight`")
        return self

    @model_serializer(mode="wrap")
    def _without_unset_options(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        always = ("function", "weight", "full_mark")
        return {k: v for k, v in dump(self).items() if k in always or v not in (None, {})}


class Limits(RecipeSection):
    """What one job in the sandbox, such as one test of a program, may use."""

    time_s: PositiveFloat = 6
    """Time spent computing or sleeping. Waiting for a busy CPU does not count. The tool
    `python` has `env.tool_timeout_s` instead."""
    memory_mb: PositiveInt = 1024
    """The resident memory of all processes, and each one's address space less threads' stacks."""
    processes: PositiveInt = 16
    """Processes and threads at once."""
    disk_mb: PositiveInt = 32
    """The size of /tmp, and of /dev/shm."""
    output_mb: PositiveInt = 16
    """Standard output and standard error together."""


class McpServer(RecipeSection):
    command: str = Field(min_length=1)
    """The program that serves tools on its standard input. `python` is the one that runs
    rollmill."""
    args: list[str] = []
    """Its arguments. One that is `${NAME}` is the value of that one of `variables`."""
    cwd: str | None = None
    """The folder that it starts in. Default: the recipe's."""
    variables: list[str] = []
    """The names of the environment variables that it is given. Their values are never stored."""
    only: list[str] = []
    """The names of the tools that the model gets. Default: all."""
    per_episode: bool = False
    """Each episode gets a server of its own, as it must if a call changes what later ones give."""
    concurrency: PositiveInt = 16
    """The most calls in flight to one server. Waiting for a turn does not count as their time."""

    @model_validator(mode="after")
    def _holds_no_secret(self) -> Self:
        if not all(map(VARIABLE.fullmatch, self.variables)):
            raise ValueError("`variables` holds only names, such as API_KEY, and not their values")
        refuse_secrets_in_args(self.args, self.variables)
        return self

    @property
    def scripts(self) -> list[Path]:
        """The files of code that its command line names."""
        words = (word for word in (self.command, *self.args) if word.endswith(_SCRIPTS))
        return [path for word in words if (path := Path(self.cwd or "", word)).is_file()]

    @property
    def name(self) -> str:
        return next(iter(self.scripts), Path(self.command)).name


ToolEntry = Annotated[
    Annotated[str, Tag("name")] | Annotated[McpServer, Tag("server")],
    Discriminator(lambda entry: "server" if isinstance(entry, dict | McpServer) else "name"),
]


class EnvSettings(RecipeSection):
    """An environment adds its own fields in a subclass."""

    model_config = ConfigDict(serialize_by_alias=True)  # `schema` is a method of pydantic's

    name: str
    """A built-in environment, `FILE.py`, `FILE.py:CLASS`, `package.module:CLASS` or an entry
    point."""
    shaping: list[RewardTerm] = []
    """Rewards whose weighted values are added to the reward. They never change the score."""
    score_timeout_s: PositiveFloat = 60
    """How long your own code may take to score one completion, or for one `step`."""
    output_schema: str | None = Field(default=None, alias="schema")
    """The JSON object that a reply must be (`--schema`): a JSON Schema as `FILE.json`, or a
    pydantic model as `FILE.py:CLASS`."""
    enforce_schema: bool | None = None
    """The server holds replies to the schema, and an invalid one is sampled again. If not, it is a
    wrong answer. Default: true in `generate`, and in a `run` that does not train."""
    schema_retries: NonNegativeInt = 2
    """How often an invalid reply is sampled again before its row fails."""
    schema_in_prompt: bool = True
    """The system prompt shows the schema. Most servers enforce one without showing it."""
    tools: list[ToolEntry] = []
    """Tools that the model may call: `python`, `FILE.py:NAME`, `package.module:NAME` or an MCP
    server."""
    max_turns: PositiveInt = 10
    """The most replies of the model in an episode."""
    max_tool_calls: PositiveInt | None = None
    """An episode ends when the model asks for more tool calls than this."""
    max_sampled_tokens: PositiveInt | None = None
    """The most tokens in all of an episode's replies."""
    max_episode_tokens: PositiveInt | None = None
    """The most tokens in an episode, with its prompt and its tools' results. Default: the model's
    context."""
    episode_timeout_s: PositiveFloat | None = None
    """An episode ends once its tools and steps have taken this long in all. Waiting for the model
    does not count."""
    tool_timeout_s: PositiveFloat = 30
    """A tool call that takes longer is stopped, and the model is told."""
    max_tool_result_chars: int = Field(default=4000, ge=100)
    """A longer result loses its middle, and says so."""
    max_tool_processes: PositiveInt | None = None
    """The most episodes at once that have a `python` or an MCP server of their own. Others wait.
    Default: one for each 128 MB of memory and each 8 files that may be open."""
    limits: Limits = Limits()
    """What one test of a program, or the tool `python`, may use. HumanEval's `check` is one test,
    and so is each assert of MBPP."""
    packages: list[str] = ["numpy"]
    """The installed packages that programs, tests and the tool `python` may import, by import
    name. List their dependencies too."""
    unsafe_no_sandbox: bool = False
    """Run the model's programs with your own rights (`--run-code-without-sandbox`)."""
