"""Annotations for parameters and settings, which pydantic checks."""

import math
import numbers
from typing import Annotated, Any

import pydantic

from safegym.errors import unknown

STRICT = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)


def increasing(span: tuple[float, float]) -> tuple[float, float]:
    if span[0] >= span[1]:
        raise ValueError(f"the range {list(span)} is empty: low must be below high")
    return span


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, got {value}")
    return value


def _as_int(value: Any) -> Any:
    """1e5 is a float to YAML and to Python, and a whole number to whoever typed it."""
    is_whole = isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0
    return math.floor(value) if is_whole else value


Number = Annotated[float, pydantic.BeforeValidator(_not_a_flag)]
Positive = Annotated[Number, pydantic.Field(gt=0)]
NonNegative = Annotated[Number, pydantic.Field(ge=0)]
Range = Annotated[tuple[Number, Number], pydantic.AfterValidator(increasing)]
Point2 = tuple[Number, Number]
Point3 = tuple[Number, Number, Number]
Whole = Annotated[int, pydantic.Field(strict=True, ge=0), pydantic.BeforeValidator(_as_int)]
Count = Annotated[int, pydantic.Field(strict=True, ge=1), pydantic.BeforeValidator(_as_int)]
Seconds = Annotated[Positive, pydantic.Field(ge=1e-12, le=1e12)]
Fraction = Annotated[Number, pydantic.Field(ge=0, le=1)]


class Section(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any, info: pydantic.ValidationInfo) -> Any:
        # A heading with every line under it commented out reads as None.
        given = {} if given is None else given
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(cls._misplaced(key, info.context or {}))
        return given

    @classmethod
    def _misplaced(cls, key: Any, context: dict[str, Any]) -> str:
        """The error for a key that the section does not have."""
        return unknown("key", key, cls.model_fields)
