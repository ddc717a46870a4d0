"""The trainer's defaults that are computed, and so are null in the stored recipe."""

from rollmill.pipeline.durable import write_json
from rollmill.pipeline.recipe.training import TrainSettings
from rollmill.pipeline.run.context import RunContext

_KEY = "train_defaults"
"""In run.json: by kind of training, the values that the run first trained with."""


def with_first_defaults(context: RunContext, settings: TrainSettings) -> TrainSettings:
    """Where a later release computes others."""
    first = context.description.get(_KEY, {}).get(_kind(settings), {})
    today = _computed(context, settings) if first else {}
    changed = {name: first[name] for name in today if first.get(name, today[name]) != today[name]}
    return settings.model_copy(update=changed)


def store_defaults(context: RunContext, settings: TrainSettings) -> None:
    stored, kind = context.description.get(_KEY, {}), _kind(settings)
    defaults = stored | {kind: _computed(context, settings) | stored.get(kind, {})}
    if defaults != stored:
        context.description[_KEY] = defaults
        # This key alone: new settings are stored only once the engines have started with them.
        write_json(context.folder.description_file, context.folder.description() | {_KEY: defaults})


def _kind(settings: TrainSettings) -> str:
    return f"{settings.algo}, {settings.loss}, {settings.weights}"


def _computed(context: RunContext, settings: TrainSettings) -> dict[str, object]:
    from rollmill.pipeline.models.loading import declared_hidden_size

    values = {
        "learning_rate": settings.peak_rate(declared_hidden_size(context.policies.base_model)),
        "batch_size": settings.rollouts_per_update,
        **settings.loss_options._asdict(),
    }
    return {name: value for name, value in values.items() if getattr(settings, name) is None}
