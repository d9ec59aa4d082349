"""`identify`: log or take flights, fit, bound, and report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym

from safegym.arrays import Floats
from safegym.filters.foreign import GetState
from safegym.identification import bounds, fitting
from safegym.identification.experiment import drive
from safegym.identification.logs import LEAST_STEPS, Logs
from safegym.identification.model import Model
from safegym.identification.report import Report, assess
from safegym.systems import registry
from safegym.systems.system import System, check_period


def _logs(
    system: System, source: Any, controls: Any, get_state: GetState | None, dt: float | None, steps: int, seed: int
) -> Logs:
    if isinstance(source, gym.vector.VectorEnv):
        raise TypeError("identify drives one env, not a vector of them")
    if isinstance(source, gym.Env):
        if controls is not None:
            raise TypeError("identify chooses an env's controls itself; pass get_state= by name")
        if not isinstance(steps, int) or steps < LEAST_STEPS:
            raise ValueError(f"steps must be a whole number of at least {LEAST_STEPS}, got {steps!r}")
        return drive(system, source, get_state, dt, steps, seed)
    if controls is None or get_state is not None:
        raise TypeError("call identify(system, states, controls) or identify(system, env, get_state=...)")
    if dt is None and system.dt is None:
        raise ValueError(f"pass dt=, the seconds between the logs' rows: {system.name} declares none")
    return Logs(system, source, controls, check_period(system.dt if dt is None else dt))


def _completed(model: Model, fit: fitting.Fit, found: bounds.Bounds) -> System:
    system, given = model.system, model.system.uncertainty

    def filled(key: str, variables: Any, amounts: Floats) -> Any:
        is_given = fitting.declared(given, variables, key)
        rows = zip(variables, amounts.tolist(), is_given, strict=True)
        return getattr(given, key) if is_given.all() else {v.name: a for v, a, is_kept in rows if a or is_kept}

    uncertainty = {
        "parameters": given.parameters,
        "actuators": filled("actuators", system.controls, found.actuators),
        "disturbance": filled("disturbance", system.states, found.disturbance),
        "noise": filled("noise", system.states, found.noise),
        "delay": fit.guess.delay,
        "lag": filled("lag", system.controls, fit.guess.lags),
    }
    values = {name: float(fit.guess.values[model.names.index(name)]) for name in fit.standard_errors}
    return registry.build(type(system), system.parameters | values | {"uncertainty": uncertainty})


def analyse(
    system: System,
    states: Any,
    controls: Any = None,
    *,
    parameters: str | Sequence[str] = (),
    dt: float | None = None,
    get_state: GetState | None = None,
    steps: int = 3000,
    seed: int = 0,
) -> Report:
    """`identify`, but silent, and returning the whole report. Its `system` is the identified one."""
    if not isinstance(system, System):
        raise TypeError(f"system must be a System instance, such as MyRobot(); got {system!r}")
    model = Model(_logs(system, states, controls, get_state, dt, steps, seed), parameters)
    fit = fitting.fit(model)
    found = bounds.find(model, fit)
    return assess(_completed(model, fit, found), model, fit, found)


def identify(
    system: System,
    states: Any,
    controls: Any = None,
    *,
    parameters: str | Sequence[str] = (),
    dt: float | None = None,
    get_state: GetState | None = None,
    steps: int = 3000,
    seed: int = 0,
    plot: str | Path | None = None,
    quiet: bool = False,
) -> System:
    """The system with the named parameters fitted, and with all of its `uncertainty` that it does not declare.

    Args:
        system: The model. Whatever its `uncertainty` states is kept, a zero too.
        states: The measured states, (T + 1, nx), or a list of such flights. Or an env, to be driven at random.
        controls: What was sent at each state but the last, (T, nu) in physical units, or a list of such flights.
        parameters: The names of the float parameters to fit.
        dt: The seconds between rows. By default the env's `dt`, or else the system's.
        get_state: For somebody else's env: ``get_state(env)`` returns the measured state.
        steps: For an env: the steps to take.
        seed: For an env: the seed of its resets and its actions.
        plot: A file to draw the forecasts and the bounds in.
        quiet: Print nothing.
    """
    report = analyse(
        system, states, controls, parameters=parameters, dt=dt, get_state=get_state, steps=steps, seed=seed
    )
    if not quiet:
        print(report)
    if plot is not None:
        report.plot(plot)
    return report.system
