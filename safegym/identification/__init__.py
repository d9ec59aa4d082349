"""From logged flights, or from an env, to a system that declares how far it is from the real plant."""

from safegym.identification.procedure import analyse, identify
from safegym.identification.report import Report, StateReport

__all__ = ["Report", "StateReport", "analyse", "identify"]
