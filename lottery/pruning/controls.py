"""The controls that can branch from a chain, to show whether its tickets are special."""

from collections.abc import Collection

from lottery.errors import InputError

CONTROLS = ("scratch", "reinit", "random_mask")


def validate_controls(controls: Collection[str]) -> None:
    if unknown := set(controls) - set(CONTROLS):
        raise InputError(f"{min(unknown)!r} is not one of the controls: {', '.join(CONTROLS)}.")


def get_round_controls(round_index: int, controls: Collection[str]) -> list[str]:
    """Return the `controls` that branch from the round `round_index`, in execution order."""
    return [
        name for name in CONTROLS if name in controls and (name == "scratch") == (round_index == 0)
    ]
