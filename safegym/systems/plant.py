"""A system as machine code that holds each control for one period."""

from safegym.arrays import Floats
from safegym.codegen import native
from safegym.codegen.integrator import Stepping
from safegym.systems.system import System


class Plant:
    def __init__(self, system: System, stepping: Stepping) -> None:
        self.system, self.stepping = system, stepping

    def hold(self, states: Floats, controls: Floats) -> Floats:
        """Advance C-ordered states (N, nx) in place under their controls, and return the least c on each one's way."""
        period, substeps, method = self.stepping
        return native.hold_rows(native.address(self.system.equations, method), states, controls, period, substeps)
