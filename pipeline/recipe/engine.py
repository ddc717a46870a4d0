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
    """Dollars per million prompt tokens."""
    output: NonNegativeFloat
    """Dollars per million completion tokens."""

    def of(self, prompt_tokens: float, completion_tokens: float) -> float:
        return (prompt_tokens * self.input + completion_tokens * self.output) / 1e6


class BatchApiSettings(RecipeSection):
    """The provider's limits and prices for batches. The defaults are OpenAI's."""

    price: Price | None = None
    """Default: half of the model's `price`."""
    max_requests: PositiveInt = 50_000
    """The most requests in a batch."""
    max_bytes: PositiveInt = 200_000_000
    """The most bytes in a batch's file."""
    queued_tokens: PositiveInt | None = None
    """The most prompt tokens in running batches. Default: learnt when the provider refuses one."""
    in_flight: PositiveInt = 50_000
    """The most groups that wait for batches, which bounds memory. Where a judge's requests or
    episodes wait, the most completions."""
    tries: PositiveInt = 3
    """The most batches that a request goes into, if it expires or fails."""


class ServerSettings(RecipeSection):
    """The vLLM servers that rollmill starts when there is no `base_url`."""

    python: str | None = None
    """The Python that has vLLM. Default: `$ROLLMILL_VLLM_PYTHON`, else rollmill's own."""
    gpus: list[str] = []
    """One entry per server: `[0, 1]` is two servers, and `["0,1"]` is one on two GPUs. Default: as
    the [plan](gpu.md#the-plan) says."""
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
    """What samples the model."""
    model: str = Field(min_length=1)
    """A Hub name or a folder; for `openai`, the endpoint's name for the model."""
    revision: str | None = None
    """A Hub branch, tag or commit. A run keeps the commit that it started with."""
    base_url: list[str] = []
    """One server's URL, or a list. One without a path gets `/v1`. Default: `vllm` starts its own
    server, and `openai` uses OpenAI's."""
    api_key_env: str | None = None
    """The environment variable with the key. Default: `OPENAI_API_KEY` or `VLLM_API_KEY`."""
    headers: dict[str, str] = {}
    """More HTTP headers: for each name, the environment variable that holds its value."""
    concurrency: PositiveInt = 64
    """The most requests in flight per server; the segments of a group count as one. A server
    gets fewer if it is overloaded or its KV cache would fill. For episodes of several turns on
    `vllm` or `embedded`, the policy's default is 256."""
    requests_per_minute: PositiveFloat | None = None
    """A rate limit over all the servers, retries included."""
    tokens_per_minute: PositiveFloat | None = None
    """A rate limit over all the servers. For `openai`, each completion counts as `max_tokens`."""
    price: Price | None = None
    """For budgets and the column `cost_usd`."""
    batch: bool | None = None
    """`openai`: send this model's requests through the batch API. Default: the recipe's `batch`."""
    batch_api: BatchApiSettings = BatchApiSettings()
    """The provider's limits and prices for batches."""
    timeout_s: PositiveFloat = 1800
    """The longest that one request may take. On `vllm` that is one segment of a reply."""
    segment_tokens: PositiveInt | None = None
    """`vllm` and `embedded`: the policy's replies are sampled and journalled in segments of so many
    tokens. Default: 192 where vLLM has a prefix cache, and 2,048 elsewhere."""
    retries: NonNegativeInt = 6
    """Retries of a request after a transient error."""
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
    """`embedded`: `cpu`, `mps`, `cuda`, `cuda:1`, or `auto` for the best there is."""
    dtype: Dtype = "auto"
    """The weights' type. For `embedded`, `auto` is bfloat16 on CUDA and float32 elsewhere. It is
    also passed to a vLLM that rollmill starts."""
    batch_tokens: PositiveInt = 32768
    """`embedded`: the most tokens in a batch, which bounds the KV cache. One group always fits."""
    server: ServerSettings = ServerSettings()
    """The vLLM servers that rollmill starts when there is no `base_url`."""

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
    def price_in_batch(self) -> Price | None:
        half = self.price and Price(input=self.price.input / 2, output=self.price.output / 2)
        return self.batch_api.price or half

    @property
    def starts_vllm(self) -> bool:
        return self.traits.is_vllm and not self.base_url

    @property
    def requests_in_flight(self) -> int:
        started = len(self.server.gpus) if self.starts_vllm else 0
        return self.concurrency * (len(self.base_url) or started or 1)


class PolicySettings(EngineSettings):
    adapter: str | None = None
    """A policy to start from (`--policy`), a run folder for its newest, or `RUN:best`. It names
    its own base model."""


AUXILIARY_ROLES = ("judge", "rewriter", "simulated_user")
AUXILIARY_REPLY_FIELDS = (
    *("model", "revision", "temperature", "max_tokens", "prefill", "extra_body"),
    "verdict",  # only a judge has it
)
ROLES = ("policy", *AUXILIARY_ROLES, "teacher")


class AuxiliarySettings(EngineSettings):
    """A judge, a rewriter or a simulated user."""

    temperature: NonNegativeFloat | None = 0.0
    """0 is greedy."""
    max_tokens: PositiveInt = 1024
    """The most tokens in a reply."""
    prefill: str = ""
    """Text that each reply starts with."""
    tries: PositiveInt = 3
    """Attempts at a readable reply. Each retry quotes the last, and says what was wrong."""


class JudgeSettings(AuxiliarySettings):
    verdict: Literal["probabilities", "text"] | None = None
    """`probabilities`: a graded verdict from the first token of the reply, without reasoning.
    `text`: the judge reasons, and writes its verdict. Default: `text` on `openai`, or with a
    `prefill`, a `temperature` above 0 or `enable_thinking: true`; else `probabilities`."""

    @property
    def reads_probabilities(self) -> bool:
        if self.verdict is not None:
            return self.verdict == "probabilities"
        thinks = self.chat_template_kwargs.get("enable_thinking")
        return self.traits.gives_tokens and not (self.prefill or self.temperature != 0 or thinks)


class TeacherSettings(EngineSettings):
    """It scores the policy's tokens, so it needs `vllm` or `embedded`, and the same tokenizer."""

    policy: str | None = None
    """A trained policy, or a run folder for its newest. It names its own base model."""
    end_of_turn: str | None = None
    """The token that it ends a reply with, such as `<|im_end|>`. Default: that of its chat
    template, or for a base model its end of text."""

    @model_validator(mode="after")
    def _scores_tokens(self) -> Self:
        if not self.traits.gives_tokens or self.batch:
            raise ValueError("only vllm and embedded can score given tokens, and not in batches")
        return self


class SamplingSettings(RecipeSection):
    group_size: PositiveInt = 16
    """Completions per task."""
    temperature: NonNegativeFloat | None = None
    """0 is greedy. Default: 1, except that a chat endpoint uses its own."""
    top_p: Share | None = Field(default=None, gt=0)
    """Nucleus sampling. Below 1, the rows do not suit GRPO."""
    top_k: PositiveInt | None = None
    """If set, the rows do not suit GRPO."""
    max_tokens: PositiveInt = 1024
    """The most tokens in a completion; fewer if the model's context ends first."""
    prefill: str = ""
    """Text that every completion starts with, and that the model continues."""
    seed: int | None = None
    """Decides the completions. Default: the recipe's `seed` if you set that, or else a random one
    that is stored with the run."""

    @property
    def exact_temperature(self) -> float:
        """For the engines that give token ids, which leave nothing to a server's defaults."""
        return 1.0 if self.temperature is None else self.temperature

    @property
    def exact_top_p(self) -> float:
        return self.top_p or 1.0
