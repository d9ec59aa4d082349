"""Backpropagation through rollouts of a backup policy, as machine code."""

import functools
from typing import Any, NamedTuple

import numpy as np

from safegym.arrays import Floats, Rows, Singles
from safegym.cbf import laws, opponents, sines
from safegym.cbf.frozen import Policy
from safegym.cbf.laws import DEPTH, DISTANCE, LINEAR, C, Law, network_share, sense, steer, wanted_action
from safegym.cbf.opponents import Moves, Opponent, aim, choose, displace
from safegym.cbf.sines import Signals
from safegym.cbf.tuning import Tuning
from safegym.codegen import executors, integrator, routines
from safegym.codegen.emitter import Value
from safegym.codegen.integrator import Stepping
from safegym.codegen.jit import call, copy, inlined, inner, kernel
from safegym.codegen.programs import Program
from safegym.codegen.routines import SharedTable, SingleTable, Table
from safegym.codegen.structs import Cube, Indices, Matrix, SingleMatrix, Struct, Vector
from safegym.codegen.tape import Tape
from safegym.codegen.threads import over_rows
from safegym.systems.equations import Equations
from safegym.systems.plant import Plant, compile_plant, hold
from safegym.systems.projection import Controls
from safegym.systems.system import System

SAMPLES = 8
"""The states of each rollout that stand for it in the gradient."""
_CHUNK = 32
_OVERDRIVE = 1.2
"""An action is pushed this far past its limit, so that the policy also uses the reserve when it is allowed to."""
_LEAST, _WHEN, _END, _SIZE, _HARM = range(5)


class Loss(Struct):
    """A rollout's loss is a step in its least c, and a mean over time of its nearness to c = 0 and its distance d."""

    scale: float
    """The unit of c."""
    width: float = 1.0
    """Of the step, in that unit."""
    pull: float = 0.0
    homing: float = 0.0
    floor: float = 0.0
    depth: float = 1.0
    """A rollout ends once c is below the floor, or it is this deep in the terminal set."""


class _Differentiable(Struct):
    controls: Controls
    substep: Plant
    substeps: int
    reserve: float
    step_back: int
    sense_back: int
    opponents: tuple[Opponent, ...]
    bounds: Matrix
    widths: Vector
    """Of the states' ranges."""


class _Memory(Struct):
    x: Cube
    """After each substep."""
    seen: Cube
    """The estimate at the start of each period."""
    c: Matrix
    errors: Cube
    costates: Cube
    """Minus the loss's gradient in the true state, for a whole range of each component."""
    moves: Moves
    whims: Matrix
    """A costate that the opponent keeps to throughout a rollout, unless it is NaN."""
    aiming: Indices
    picks: Indices
    sensed: Cube
    control: Cube
    seeds: Cube
    """The loss's gradient in the network's outputs."""
    adjoint: Matrix
    """Its gradient in the state."""
    in_control: Matrix
    in_sensed: Matrix
    least: Vector
    signals: Signals
    rows: Indices


@functools.lru_cache(maxsize=8)
def _pullbacks(equations: Equations, method: str, inputs: Program, chart: Program | None) -> tuple[int, int]:
    text, nx, nu = laws.source(equations, inputs, chart), len(equations.x), len(equations.u)

    def step_back(
        plain: Any, states: Table, controls: Table, errors: Table, adjoint: Table, in_control: Table, h: Value
    ) -> None:
        plant = executors.run(text, (tape := Tape(plain)).functions)
        x, u, w = tape.watch(states.read(nx)), tape.watch(controls.read(nu)), tape.watch(errors.read(len(equations.w)))
        end = plant.wrap(
            plant.saturate(integrator.step(plant, method, x, plant.rate(x, u, w), u, w, tape.watch([h])[0]))
        )
        gradient, earlier = tape.pull_back(end, adjoint.read(nx), [*x, *u]), in_control.read(nu)
        adjoint.write(*gradient[:nx])
        in_control.write(*(a + b for a, b in zip(earlier, gradient[nx:], strict=True)))

    def sense_back(
        plain: Any, states: Table, given: SharedTable, slopes: SingleTable, seeds: Table, adjoint: Table, gap: Value
    ) -> None:
        plant = executors.run(text, (tape := Tape(plain)).functions)
        x = tape.watch(states.read(nx))
        results = [*plant.features(x), *laws.sensed(plant, x, nu, given, gap), *x]
        weights = [*slopes.read(len(inputs.results)), *seeds.read(LINEAR + nu), *adjoint.read(nx)]
        adjoint.write(*tape.pull_back(results, weights, x))

    return (
        routines.address("step_back" + method + equations.plant_source, lambda: ("", step_back)),
        routines.address("sense_back" + text, lambda: ("", sense_back)),
    )


@inlined
def _errors(plant: _Differentiable, work: _Memory, step: int) -> Matrix:
    return work.errors[step] if len(plant.opponents) else plant.substep.nominal


@inlined
def _forward(plant: _Differentiable, law: Law, loss: Loss, work: _Memory, steps: int, out: Matrix) -> None:
    going = work.rows[: len(out)]
    for row in range(len(out)):
        going[row], out[row, _LEAST] = row, np.inf
    for step in range(steps + 1):
        now, count = step * plant.substeps, 0
        seen, is_opposed = work.seen[step], len(plant.opponents) > 0
        for row in going:
            copy(work.x[now, row], seen[row])
        for opponent in plant.opponents[:step]:
            displace(opponent, work.x[now], 1.0, going, work.moves, seen, work.c[step])
        sense(law, seen, going, work.signals, work.sensed[step])
        for row in going:
            c = work.c[step, row] = work.least[row] if is_opposed and step else work.sensed[step, row, C]
            out[row, _END] = step
            # Nothing can be done about the start's c.
            if step and not c >= out[row, _LEAST]:
                out[row, _LEAST], out[row, _WHEN] = c if c == c else loss.floor, step
            if step < steps and (step == 0 or (c > loss.floor and work.sensed[step, row, DEPTH] < loss.depth)):
                going[count], count = row, count + 1
        going = going[:count]
        if not count:
            return
        steer(plant.controls, law.network, plant.reserve, work.signals, work.sensed[step], going, work.control[step])
        for opponent in plant.opponents:
            aiming = 0
            for row in going:
                copy(work.whims[row], work.moves.costate[row])
                if np.isnan(work.whims[row, 0]):
                    work.aiming[aiming], aiming = row, aiming + 1
            aim(opponent, seen, work.aiming[:aiming], work.moves)
            choose(opponent, plant.bounds, seen, work.control[step], going, work.moves, work.errors[step])
            displace(opponent, seen, -1.0, going[: 0 if step else count], work.moves, work.x[0], work.least)
        for later in range(now + 1, now + plant.substeps + 1):
            for row in going:
                copy(work.x[later - 1, row], work.x[later, row])
            hold(plant.substep, work.x[later], work.control[step], _errors(plant, work, step), work.least, going)


@inlined
def _through_policy(plant: _Differentiable, work: _Memory, step: int, row: int) -> None:
    """From the gradient in the control, those in the network's outputs and in what was sensed."""
    limits, sensed, outputs = plant.controls.limits, work.sensed[step, row], work.signals.outputs[row]
    share = network_share(sensed[DEPTH])
    for j in range(limits.shape[1]):
        gradient, action = (
            work.in_control[row, j] * (limits[1, j] - limits[0, j]) / 2,
            wanted_action(sensed, outputs, j),
        )
        # At a limit the true gradient is zero. The weights still learn which way the action should move.
        is_useful = abs(action) < _OVERDRIVE or gradient * action > 0
        work.seeds[step, row, j] = share * gradient if is_useful else 0.0
        gradient = gradient if abs(action) < 1 - plant.reserve else 0.0
        work.signals.seeds[row, j], work.in_sensed[row, LINEAR + j] = share * gradient, gradient
        if 0 < share < 1:
            work.in_sensed[row, DEPTH] -= gradient * outputs[j]


@inlined
def _add_loss(loss: Loss, work: _Memory, step: int, steps: int, row: int, out: Vector) -> None:
    c, distance = work.c[step, row] / loss.scale, work.sensed[step, row, DISTANCE]
    if step == out[_WHEN]:
        work.in_sensed[row, C] -= 1 / (1 + (c / loss.width) ** 2) / loss.width / loss.scale
    # What a lost rollout does on its way is of no interest.
    if out[_LEAST] > 0:
        work.in_sensed[row, C] -= loss.pull / steps / (0.3 + max(c, 0.0)) ** 2 / loss.scale
        work.in_sensed[row, DISTANCE] += loss.homing / steps / (1 + distance)


@inlined
def _backward(plant: _Differentiable, law: Law, loss: Loss, work: _Memory, steps: int, out: Matrix) -> None:
    signals, count = work.signals, 0
    for step in range(steps, -1, -1):
        now, acting = step * plant.substeps, work.rows[:count]
        for row in acting:
            work.in_control[row] = 0.0
        for earlier in range(now + plant.substeps - 1, now - 1 if count else now + plant.substeps, -1):
            tables = work.x[earlier], work.control[step], _errors(plant, work, step), work.adjoint, work.in_control
            call(plant.step_back, acting, (*tables, plant.substep.period))
        for row in acting[: count * len(plant.opponents)]:
            for i, width in enumerate(plant.widths):
                work.costates[step, row, i] = -width * work.adjoint[row, i]
        sense(law, work.seen[step], acting, signals, work.sensed[step])
        for with_slopes in (False, True):
            sines.run(law.network, signals, acting, with_slopes)
            for row in acting[: 0 if with_slopes else count]:
                work.in_sensed[row] = 0.0
                _through_policy(plant, work, step, row)
        for row in range(len(out)):
            if out[row, _END] == step:
                work.rows[count], count = row, count + 1
                work.adjoint[row], work.in_sensed[row], signals.slopes[row] = 0.0, 0.0, 0.0
        for row in work.rows[:count]:
            _add_loss(loss, work, step, steps, row, out[row])
        tables_back = work.seen[step], law.parameters, signals.slopes, work.in_sensed, work.adjoint
        call(plant.sense_back, work.rows[:count], (*tables_back, law.clearance))


@inlined
def _length(vector: Vector) -> float:
    total = 0.0
    for part in vector:
        total += part * part
    return np.sqrt(total)


@inner
def _pick(vectors: Cube, row: int, end: int, phase: float, picks: Indices) -> float:
    """Sample a rollout's steps systematically, in proportion to their vectors' lengths, and return the sum of those."""
    total, reached, sample = 0.0, 0.0, 0
    for step in range(end):
        total += _length(vectors[step, row])
    for step in range(end if total < np.inf else 0):
        reached += _length(vectors[step, row])
        while sample < SAMPLES and (sample + phase) / SAMPLES * total < reached:
            picks[sample], sample = step, sample + 1
    return total if sample == SAMPLES else 0.0


@kernel
def _differentiate(
    plant: _Differentiable,
    law: Law,
    loss: Loss,
    work: _Memory,
    steps: int,
    states: Matrix,
    phase: float,
    out: Matrix,
    features: SingleMatrix,
    seeds: SingleMatrix,
    lessons: Matrix,
) -> None:
    """Move the states to their rollouts' ends. If there is space, also write `SAMPLES` of each.

    These are features with their seeds, scaled to unit length; and for an opponent, states with their costates.
    """
    for row in range(len(states)):
        copy(states[row], work.x[0, row])
    _forward(plant, law, loss, work, steps, out)
    for row in range(len(states)):
        copy(work.x[int(out[row, _END]) * plant.substeps, row], states[row])
    if not len(seeds):
        return
    _backward(plant, law, loss, work, steps, out)
    for row in range(len(states)):
        out[row, _SIZE] = _pick(work.seeds, row, int(out[row, _END]), phase, work.picks)
        for sample in range(SAMPLES if out[row, _SIZE] > 0 else 0):
            step, work.rows[0] = work.picks[sample], row
            sense(law, work.seen[step], work.rows[:1], work.signals, work.sensed[step])
            copy(work.signals.features[row, : features.shape[1]], features[row * SAMPLES + sample])
            for j in range(seeds.shape[1]):
                seeds[row * SAMPLES + sample, j] = work.seeds[step, row, j] / _length(work.seeds[step, row])
        out[row, _HARM] = _pick(work.costates, row, int(out[row, _END]) * len(plant.opponents), phase, work.picks)
        for sample in range(SAMPLES if out[row, _HARM] > 0 else 0):
            copy(work.seen[work.picks[sample], row], lessons[row * SAMPLES + sample])
            copy(work.costates[work.picks[sample], row], lessons[row * SAMPLES + sample, len(plant.widths) :])


class Outcomes(NamedTuple):
    least: Floats
    """The least c at the end of any period."""
    when: Rows
    """The period at which that was."""
    end: Rows
    """The period at which the rollout reached the terminal set, the floor or its horizon."""
    last: Floats
    """The state at the end."""
    sizes: Floats
    features: Singles
    seeds: Singles
    """The loss's gradient is the sum over rollouts of its size times the mean of seed·∂outputs(features)."""
    harm: Floats
    states: Floats
    costates: Floats
    """The same for an opponent: each rollout's weight, and samples of the gradient in the state, which it descends."""


class Backpropagation:
    def __init__(self, system: System, stepping: Stepping, tuning: Tuning) -> None:
        self._system, self.stepping, self._reserve, self.clearance = system, stepping, tuning.reserve, tuning.clearance
        self._bounds = opponents.bounds(system, tuning.dt, tuning.allowance)
        self._spare: list[_Memory] = []

    def _borrow(self, law: Law, against: tuple[Opponent, ...], steps: int) -> _Memory:
        """Memory for one thread."""
        try:
            memory = self._spare.pop()
            is_large = len(memory.control) > steps and len(memory.signals.work) >= sines.GROUP * law.network.memory
            if is_large and (memory.moves.signals.work is not memory.signals.work) == bool(against):
                return memory
        except IndexError:
            pass
        nx, nu = len(self._system.states), len(self._system.controls)
        signals = sines.new_signals([law.network], _CHUNK)
        return _Memory(
            x=np.zeros(((steps + 1) * self.stepping.substeps, _CHUNK, nx)),
            seen=np.zeros((steps + 1, _CHUNK, nx)),
            c=np.zeros((steps + 1, _CHUNK)),
            errors=np.zeros((steps + 1, _CHUNK, len(self._system.equations.w))),
            costates=np.zeros((steps + 1, _CHUNK, nx)),
            moves=opponents.new_moves(list(against), signals, np.zeros((_CHUNK, nx))),
            whims=np.zeros((_CHUNK, nx)),
            aiming=np.arange(_CHUNK),
            picks=np.zeros(SAMPLES, np.int64),
            sensed=np.zeros((steps + 1, _CHUNK, LINEAR + nu)),
            control=np.zeros((steps + 1, _CHUNK, nu)),
            seeds=np.zeros((steps + 1, _CHUNK, nu)),
            adjoint=np.zeros((_CHUNK, nx)),
            in_control=np.zeros((_CHUNK, nu)),
            in_sensed=np.zeros((_CHUNK, LINEAR + nu)),
            least=np.zeros(_CHUNK),
            signals=signals,
            rows=np.arange(_CHUNK),
        )

    def __call__(
        self,
        policy: Policy,
        loss: Loss,
        starts: Floats,
        steps: int,
        phase: float | None = None,
        whims: Floats | None = None,
    ) -> Outcomes:
        """Follow the policy. With a `phase` between 0 and 1, for its samples, also find the gradient.

        Each row of `whims` that is not NaN takes the place of the opponent's costate, which makes the errors steady.
        """
        system, (period, substeps, method), rest = self._system, self.stepping, policy.rest
        law = laws.compile_law(system.equations, policy, self.clearance)
        substep = compile_plant(system.equations, Stepping(period / substeps, 1, method), -np.inf)
        pullbacks = _pullbacks(system.equations, method, policy.inputs, rest and rest.chart)
        against, ranges = opponents.compile_opponents(system.equations, policy), system.region.high - system.region.low
        plant = _Differentiable(
            system.control_set.compiled, substep, substeps, self._reserve, *pullbacks, against, self._bounds, ranges
        )
        each, out, ends = 0 if phase is None else SAMPLES, np.zeros((len(starts), 5)), starts.copy()
        widths = len(policy.inputs.results), len(system.controls)
        features, seeds = (np.zeros((each * len(starts), width), np.float32) for width in widths)
        lessons = np.zeros((len(seeds), 2 * len(ranges) * len(against)))

        def differentiate(rows: slice) -> None:
            work = self._borrow(law, against, steps)
            for first in range(rows.start, min(rows.stop, len(starts)), _CHUNK):
                last = min(first + _CHUNK, rows.stop)
                work.whims[: len(out[first:last])] = np.nan if whims is None else whims[first:last]
                samples = (table[each * first : each * last] for table in (features, seeds, lessons))
                _differentiate(plant, law, loss, work, steps, ends[first:last], phase or 0.0, out[first:last], *samples)
            self._spare.append(work)

        over_rows(differentiate, len(starts), _CHUNK)
        when, end = out[:, [_WHEN, _END]].T.astype(np.int64)
        states, costates = np.hsplit(lessons, 2)
        costates = costates / ranges if against else costates
        return Outcomes(
            out[:, _LEAST], when, end, ends, out[:, _SIZE], features, seeds, out[:, _HARM], states, costates
        )
