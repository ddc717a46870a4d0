"""TODO."""

from rollmill.pipeline.recipe.engine import EngineSettings


def create_engine(settings: EngineSettings) -> Engine:
    if settings.engine == "openai":
        from rollmill.pipeline.engines.openai.engine import OpenAIEngine

        return OpenAIEngine(settings)
    if settings.engine == "vllm":
        from rollmill.pipeline.engines.vllm.engine import VllmEngine

        return VllmEngine(settings)

    from rollmill.pipeline.models.requirements import require_torch

    require_torch("The embedded engine")
    from rollmill.pipeline.engines.embedded.engine import EmbeddedEngine

    return EmbeddedEngine(settings)
