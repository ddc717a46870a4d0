"""torch is optional, so its absence gets a message before anything imports it."""

from importlib.util import find_spec

from rollmill.pipeline.errors import InputError


def require_torch(purpose: str) -> None:
    if not all(map(find_spec, ("torch", "peft"))):
        raise InputError(
            f"{purpose} needs torch and peft. In rollmill's checkout, run: pip install '.[train]'"
        )


def has_device(name: str) -> bool:
    if name in ("auto", "cpu"):
        return True
    require_torch("Training")
    from rollmill.pipeline.models.devices import choose_device

    try:
        choose_device(name)
    except InputError:
        return False
    return True
