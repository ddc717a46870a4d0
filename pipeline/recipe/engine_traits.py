"""The engines that a recipe may name. It imports nothing heavy, since `--help` lists them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EngineTraits:
    """What the rest of rollmill may ask about an engine, without importing or creating it."""

    gives_tokens: bool = False
    """It gives token ids and log-probabilities, and loads policies. If not, it gives only text."""
    is_api: bool = False
    """A provider runs the model, and bills by tokens."""
    in_process: bool = False
    """It loads the model with torch in our own process, on `device`, and takes no `base_url`."""
    is_vllm: bool = False
    """vLLM runs the model. Without a `base_url`, rollmill starts it on this machine's GPUs."""
    key_variable: str = ""
    """The default of `api_key_env`."""


# Each has its class in engines/registry.py.
ENGINE_TRAITS = {
    "embedded": EngineTraits(gives_tokens=True, in_process=True),
    "vllm": EngineTraits(gives_tokens=True, is_vllm=True, key_variable="VLLM_API_KEY"),
    "openai": EngineTraits(is_api=True, key_variable="OPENAI_API_KEY"),
}


def traits_of(name: object) -> EngineTraits:
    """For a name that has not been validated, such as a flag's. An unknown one has no traits."""
    return ENGINE_TRAITS.get(str(name), EngineTraits())
