"""Annotations for parameters and settings, which pydantic checks."""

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


Number = Annotated[float, pydantic.BeforeValidator(_not_a_flag)]
Positive = Annotated[Number, pydantic.Field(gt=0)]
NonNegative = Annotated[Number, pydantic.Field(ge=0)]
Range = Annotated[tuple[Number, Number], pydantic.AfterValidator(increasing)]
Point2 = tuple[Number, Number]
Point3 = tuple[Number, Number, Number]
Whole = Annotated[int, pydantic.Field(strict=True, ge=0, le=10**8)]
Count = Annotated[Whole, pydantic.Field(ge=1)]
Fraction = Annotated[Number, pydantic.Field(ge=0, le=1)]


class Section(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        # A heading with every line under it commented out reads as None.
        given = {} if given is None else given
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(unknown("key", key, cls.model_fields))
        return given
