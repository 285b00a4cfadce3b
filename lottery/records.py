"""The base class of all settings records, and the formatting of their validation errors."""

from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator


class Record(BaseModel):
    """An immutable, keyword-only model that rejects unknown keys and does not coerce types."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                matches = get_close_matches(key.lower(), cls.model_fields, n=1)
                remedy = (
                    f'Did you mean "{matches[0]}"?'
                    if matches
                    else f"The valid keys are {', '.join(cls.model_fields)}."
                )
                raise UnknownKeyError(key, remedy)
        return values


class UnknownKeyError(ValueError):
    def __init__(self, key: str, remedy: str) -> None:
        super().__init__(f"no such key. {remedy}")
        self.key = key


def format_validation_error(error: ValidationError, *prefix: str) -> str:
    """Return one line per invalid value, starting with its dotted key below `prefix`."""
    lines = []
    for detail in error.errors():
        cause = detail.get("ctx", {}).get("error")
        path = [
            *prefix,
            *detail["loc"],
            *([cause.key] if isinstance(cause, UnknownKeyError) else []),
        ]
        if cause is not None:
            message = str(cause)
        elif detail["type"] == "missing":
            message = "is missing."
        elif detail["type"] == "model_type":
            message = f"should be a table of keys, not {detail['input']!r}."
        else:
            message = f"{detail['msg'].removeprefix('Input ')}, not {detail['input']!r}."
        lines.append(f"{'.'.join(map(str, path))}: {message}" if path else message)
    return "\n".join(lines)
