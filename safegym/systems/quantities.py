"""Annotations for parameters and settings, which pydantic checks."""

from typing import Annotated, Any

import pydantic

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
