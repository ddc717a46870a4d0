"""Creates the engine that a recipe names.

A new engine is a subclass of `Engine`, a line here, and a line in recipe/engine_traits.py.
"""

import pkgutil

from rollmill.pipeline.engines.base import Engine
from rollmill.pipeline.models.requirements import require_torch
from rollmill.pipeline.recipe.engine import EngineSettings

# By name, so that an engine's libraries load only when it is used.
_CLASSES = {
    "embedded": "rollmill.pipeline.engines.embedded.engine:EmbeddedEngine",
    "vllm": "rollmill.pipeline.engines.vllm.engine:VllmEngine",
    "openai": "rollmill.pipeline.engines.openai.engine:OpenAIEngine",
}


def create_engine(settings: EngineSettings) -> Engine:
    if settings.traits.in_process:
        require_torch(f"The {settings.engine} engine")
    engine_class: type[Engine] = pkgutil.resolve_name(_CLASSES[settings.engine])
    return engine_class(settings)
