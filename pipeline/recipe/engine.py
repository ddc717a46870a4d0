"""The recipe fields that say which model answers, and how it is reached."""

import re
from typing import TYPE_CHECKING, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from rollmill.pipeline.recipe.engine_traits import ENGINE_TRAITS, EngineTraits
from rollmill.pipeline.recipe.secrets import VARIABLE, refuse_secret_names, refuse_secrets_in_body
from rollmill.pipeline.recipe.section import RecipeSection, Share

Dtype = Literal["auto", "float32", "bfloat16", "float16"]

# Set through `extra_body`, these would make the stored rows describe other sampling than was done.
_OWN_FIELDS = {"model", "messages", "prompt", "n", "stream", "temperature", "top_p", "top_k"}
_AZURE_QUERY = re.compile(r"(api-version=[\w.-]+)?")


if TYPE_CHECKING:
    EngineName = str
else:
    EngineName = Literal[*ENGINE_TRAITS]


class Price(RecipeSection):
    """Dollars for a million tokens."""

    input: NonNegativeFloat
    output: NonNegativeFloat

    def of(self, prompt_tokens: float, completion_tokens: float) -> float:
        return (prompt_tokens * self.input + completion_tokens * self.output) / 1e6


class ServerSettings(RecipeSection):
    """The vLLM servers that rollmill starts when there is no `base_url`."""

    python: str | None = None
    """The Python that has vLLM. Default: `$ROLLMILL_VLLM_PYTHON`, else rollmill's own."""
    gpus: list[str] = []
    """One server an entry: `[0, 1]` is two servers, `["0,1"]` is one on two GPUs."""
    args: list[str] = []
    """More arguments for vLLM. On the same flag they win over rollmill's and the recipe's."""
    env: dict[str, str] = {}
    """More environment variables for vLLM."""
    start_timeout_s: PositiveFloat = 1800
    """How long a server may take to download and load the model."""

    @model_validator(mode="after")
    def _holds_no_secret(self) -> Self:
        refuse_secret_names([argument.partition("=")[0] for argument in self.args] + [*self.env])
        return self


class EngineSettings(RecipeSection):
    engine: EngineName = "embedded"
    """`embedded`, `vllm` or `openai`."""
    model: str = Field(min_length=1)
    """A Hub name or a folder; for `openai`, the endpoint's name for the model."""
    revision: str | None = None
    """A Hub branch, tag or commit. A run keeps the commit that it started with."""
    base_url: list[str] = []
    """One server or several. Without any, `vllm` starts its own and `openai` uses OpenAI's."""
    api_key_env: str | None = None
    """The environment variable with the key. Default: `OPENAI_API_KEY` or `VLLM_API_KEY`."""
    headers: dict[str, str] = {}
    """More HTTP headers: for each name, the environment variable that holds its value."""
    concurrency: PositiveInt = 64
    """The most requests in flight for each server. An overloaded one gets fewer."""
    requests_per_minute: PositiveFloat | None = None
    """Over all its servers, retries included."""
    tokens_per_minute: PositiveFloat | None = None
    """Over all its servers. For `openai`, a request counts with its longest replies."""
    price: Price | None = None
    """Dollars for a million `input` and `output` tokens."""
    timeout_s: PositiveFloat = 1800
    """The longest that one request may take."""
    retries: NonNegativeInt = 6
    """Further tries of a request that failed for a passing cause."""
    max_outage_s: NonNegativeFloat = 3600
    """How long to wait for a server that has gone down, before the run stops."""
    chat_template: str | None = None
    """A Jinja chat template in place of the model's own."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Passed to the chat template, such as `enable_thinking`."""
    extra_body: dict[str, JsonValue] = {}
    """Added to every request to a server. A value `${NAME}` is read from the environment."""
    continues_prefill: bool = False
    """`openai`: the server has `continue_final_message`. Otherwise no prefill is sent."""
    device: str = "auto"
    """`embedded`: `cpu`, `mps`, `cuda`, `cuda:1`, or the best there is."""
    dtype: Dtype = "auto"
    """The weights' type. `auto` is bfloat16 on CUDA and float32 elsewhere; vLLM has its own."""
    batch_tokens: PositiveInt = 32768
    """`embedded`: the most tokens, prompts and longest replies, that are in the batch at once."""
    server: ServerSettings = ServerSettings()

    @field_validator("base_url", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value or []

    @field_validator("base_url")
    @classmethod
    def _are_addresses(cls, urls: list[str]) -> list[str]:
        for parts in map(urlsplit, urls):
            if parts.username or parts.password or not _AZURE_QUERY.fullmatch(parts.query):
                raise ValueError(
                    "an address is stored with the run, so it cannot hold a password or a query "
                    "other than api-version; put the key in an environment variable"
                )
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError(f"'{parts.geturl()}' is no address like http://localhost:8000/v1")
        return urls

    @field_validator("api_key_env")
    @classmethod
    def _is_variable_name(cls, name: str | None) -> str | None:
        if name is not None and not VARIABLE.fullmatch(name):
            raise ValueError("give the upper-case name of an environment variable, not the key")
        return name

    @field_validator("headers")
    @classmethod
    def _are_variable_names(cls, headers: dict[str, str]) -> dict[str, str]:
        for name, variable in headers.items():
            if not re.fullmatch(r"[\w-]+", name, re.ASCII):
                raise ValueError("a header's name has only letters, digits and hyphens")
            if not VARIABLE.fullmatch(variable):
                raise ValueError(
                    f"for {name}, give the upper-case name of an environment variable, "
                    "not the value: a recipe is stored with the run"
                )
        return headers

    @model_validator(mode="after")
    def _fits_engine(self) -> Self:
        if self.traits.in_process and self.base_url:
            raise ValueError("base_url needs a server's engine: add --engine vllm or openai")
        if clash := sorted(_OWN_FIELDS & self.extra_body.keys()):
            raise ValueError(f"extra_body cannot set {clash[0]}: rollmill sets and stores it")
        refuse_secrets_in_body(self.extra_body)
        return self

    @property
    def traits(self) -> EngineTraits:
        return ENGINE_TRAITS[self.engine]

    @property
    def starts_vllm(self) -> bool:
        return self.traits.is_vllm and not self.base_url

    @property
    def requests_in_flight(self) -> int:
        started = len(self.server.gpus) if self.starts_vllm else 0
        return self.concurrency * (len(self.base_url) or started or 1)


class PolicySettings(EngineSettings):
    adapter: str | None = None
    """A LoRA policy to start from (`--policy`), or a run folder for its newest one."""


AUXILIARY_REPLY_FIELDS = ("model", "revision", "temperature", "max_tokens", "prefill", "extra_body")


class AuxiliarySettings(EngineSettings):
    """A judge or a rewriter."""

    temperature: NonNegativeFloat | None = 0.0
    max_tokens: PositiveInt = 1024
    prefill: str = ""
    """Text that its reply starts with."""
    tries: PositiveInt = 3
    """How often an unreadable reply is asked for in all."""


class SamplingSettings(RecipeSection):
    group_size: PositiveInt = 16
    """Answers to each task."""
    temperature: NonNegativeFloat | None = None
    """0 is greedy. Unset, a chat endpoint uses its own, and the other engines 1."""
    top_p: Share | None = Field(default=None, gt=0)
    """Below 1, the rows do not suit GRPO. Unset, it is as with `temperature`."""
    top_k: PositiveInt | None = None
    """If set, the rows do not suit GRPO."""
    max_tokens: PositiveInt = 1024
    """The longest reply."""
    prefill: str = ""
    """Text that every reply starts with, and that the model continues."""
    seed: int | None = None
    """Decides the replies. Default: the recipe's `seed` if that is set, else drawn for the run."""

    @property
    def exact_temperature(self) -> float:
        """For the engines that give token ids, which leave nothing to a server's defaults."""
        return 1.0 if self.temperature is None else self.temperature

    @property
    def exact_top_p(self) -> float:
        return self.top_p or 1.0


DECIDES_HELPER_REPLIES = AUXILIARY_REPLY_FIELDS  # forwarded
