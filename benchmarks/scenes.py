"""The figures of docs/scenes.md: hostile agents and a goal-seeker among obstacles, the time of a call, and PPO.

python benchmarks/scenes.py hostile [--robots Car QuadrotorForest Drone] [--uncertain] [--scenes 1000] [--folder DIR]
python benchmarks/scenes.py speed
python benchmarks/scenes.py ppo [--steps 300000]
"""

import argparse
import contextlib
import io
import math
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from peers import import_cbfpy
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation
from timing import latencies, machine, side_by_side, table

import safegym
from safegym import Body, Control, FilterStatus, Scene, State, System
from safegym.agents.hostile import RandomAgent
from safegym.math import cos, sin, tan
from safegym.systems.plants.quadrotor import QuadrotorForest

SIDE, HEIGHT, FENCE = 16.0, 4.0, 1000.0
"""The field is centred on the origin. Its sides are balls of the last radius, so that no robot can leave."""
START, GOAL = np.array([-7.0, 0.0]), np.array([7.0, 0.0])
ARRIVAL, CRUISE, LOOKAHEAD = 0.5, 1.5, 0.8
STRIDE, TURNING_RADIUS, ROUTE_GAP = 0.2, 1.6, 0.15
"""A route's points are a stride apart. Its curves are no tighter, and it leaves the body no less room, than these."""
SUBSTEPS = 10


class Car(System):
    """A kinematic bicycle, which cannot turn on the spot, nor steer at once."""

    wheelbase: float = 0.5

    states = (
        State("px", -8, 8, "m", enclosed=False),
        State("py", -8, 8, "m", enclosed=False),
        State.angle("heading"),
        State("v", -1, 3, "m/s", saturated=True),
        State("steering", -0.5, 0.5, "rad", saturated=True),
    )
    controls = (Control("a", -3, 3, "m/s²"), Control("steering_rate", -2, 2, "rad/s"))
    body = Body(("px", "py"), radius=0.3)
    dt = 0.05

    def dynamics(self, x, u):
        return x.v * cos(x.heading), x.v * sin(x.heading), x.v * tan(x.steering) / self.wheelbase, u.a, u.steering_rate


class Drone(System):
    """A ball that flies among balls."""

    states = (
        *(State(name, -8, 8, "m", enclosed=False) for name in ("px", "py", "pz")),
        *(State(name, -3, 3, "m/s") for name in ("vx", "vy", "vz")),
    )
    controls = tuple(Control(name, -4, 4, "m/s²") for name in ("ax", "ay", "az"))
    body = Body(("px", "py", "pz"), radius=0.25)
    dt = 0.05

    def dynamics(self, x, u):
        return x.vx, x.vy, x.vz, u.ax, u.ay, u.az


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-9)


def drive(car, x, offsets, speed):
    """Pure pursuit of the points at these offsets from the robots."""
    bearing = np.arctan2(offsets[:, 1], offsets[:, 0]) - x[:, 2]
    sideways = np.where(np.cos(bearing) > 0, np.sin(bearing), np.sign(np.sin(bearing)))
    steering = np.arctan2(2 * car.wheelbase * sideways, np.linalg.norm(offsets, axis=1))
    return np.c_[4 * (speed - x[:, 3]), 10 * (steering - x[:, 4])]


def glide(drone, x, offsets, speed):
    return 4 * (speed * unit(offsets) - x[:, 3:])


def fly(quadrotor, x, offsets, speed):
    """A cascade: velocity, then the direction of thrust, then body rates."""
    velocity, most = np.c_[speed * unit(offsets), 2.5 - x[:, 2]], 2 * speed
    force = quadrotor.mass * ((3 * (velocity - x[:, 7:10])).clip(-most, most) + np.array([0, 0, quadrotor.gravity]))
    in_body = Rotation.from_quat(x[:, [4, 5, 6, 3]]).inv().apply(force)
    return np.c_[in_body[:, 2], 18 * (6 * np.cross([0, 0, 1], unit(in_body)) - x[:, 10:])]


class Robot(NamedTuple):
    make: type
    steer: Callable
    top_speed: float
    rest: dict
    """The states that are not zero at a start."""
    uncertainty: dict


def errors(disturbed, amount, **noise):
    disturbance = dict.fromkeys(disturbed.split(), amount)
    return {"actuators": 0.05, "disturbance": disturbance, "noise": {"px": 0.02, "py": 0.02, **noise}, "delay": 1}


ROBOTS = {
    "Car": Robot(Car, drive, 3.0, {}, errors("v", 0.2, heading=0.01, v=0.02)),
    "QuadrotorForest": Robot(QuadrotorForest, fly, 4.0, {"pz": 2.5, "qw": 1.0}, errors("vx vy vz", 0.2)),
    "Drone": Robot(Drone, glide, 3.0, {}, errors("vx vy vz", 0.2, pz=0.02)),
}


def fitted(name, is_uncertain, folder):
    """The shipped CBF if there is one. Any other is fitted with default settings, once."""
    if name == "QuadrotorForest" and not is_uncertain:
        return safegym.load_cbf(name)
    system = ROBOTS[name].make(uncertainty=ROBOTS[name].uncertainty if is_uncertain else {})
    if not (path := folder / f"{name}{'-uncertain' * is_uncertain}.safetensors").exists():
        started = time.perf_counter()
        folder.mkdir(parents=True, exist_ok=True)
        safegym.VertexCBFTrainer(system, progress=False).fit().save(path)
        print(f"Fitted {path.stem} in {time.perf_counter() - started:.0f} s", flush=True)
    return safegym.load_cbf(path, system=system)


def draw_field(rng, body):
    """Centres and radii: the sides, posts, two dead ends, and two walls with a gap of 0.8 to 2 body widths."""
    size, thickness, line = len(body.position), 0.15, np.arange(8) * 0.3
    half = np.array([SIDE, SIDE, HEIGHT][:size]) / 2
    posts, walls = rng.uniform(-half, half, (30 if size == 2 else 100, size)), []
    for _ in range(2):
        width, gap = rng.uniform(0.6, 1), 2 * body.radius * rng.uniform(0.8, 2)
        dead_end = np.r_[1j * width * line, -line - 0.3, 1j * width * line[-1] - line - 0.3]
        doorway = 1j * np.r_[line + thickness + gap / 2, -line - thickness - gap / 2]
        walls += [
            shape * np.exp(1j * rng.uniform(0, math.tau)) + complex(*rng.uniform(-4.5, 4.5, 2))
            for shape in (dead_end, doorway)
        ]
    walls = np.concatenate(walls)
    centres = np.r_[
        np.diag(half + FENCE), -np.diag(half + FENCE), posts, np.c_[walls.real, walls.imag, 0 * walls.real][:, :size]
    ]
    radii = rng.uniform(0.05, 0.4 if size == 2 else 0.9, len(posts))
    return centres, np.r_[np.full(2 * size, FENCE), radii, np.full(len(walls), thickness)]


def find_route(centres, radii, body, beam=80):
    """Breadth first over a grid of positions and headings, by arcs that a car can drive. None if it finds no way."""
    size, turn, cell = centres.shape[1], STRIDE / TURNING_RADIUS, 1.5 * STRIDE
    seen = np.zeros((int(SIDE / cell) + 2, int(SIDE / cell) + 2, round(math.tau / (2 * turn))), bool)
    if (np.linalg.norm(centres - np.r_[START, 0][:size], axis=1) - radii).min() < body.radius + ROUTE_GAP:
        return None
    routes, headings = np.array([[complex(*START)]]), np.zeros(1)
    while len(routes) and routes.shape[1] * STRIDE < 2 * SIDE:
        turns = np.tile([0, -turn, turn], len(routes))
        routes, headings = routes.repeat(3, 0), headings.repeat(3)
        arcs = routes[:, -1:] + STRIDE * np.exp(1j * (headings[:, None] + turns[:, None] * [0.5, 1.5])).cumsum(1)
        routes, headings = np.c_[routes, arcs], headings + 2 * turns
        points = np.stack([arcs.real, arcs.imag, 0 * arcs.real], 2)[..., :size]
        gaps = (cdist(points.reshape(-1, size), centres) - radii).reshape(len(arcs), -1).min(1) - body.radius
        cells = np.c_[(points[:, -1, :2] + SIDE / 2) / cell, np.rint(headings / (2 * turn))].astype(int)
        keys = np.ravel_multi_index(cells.T, seen.shape, mode="wrap")
        fresh = np.flatnonzero((gaps >= ROUTE_GAP) & ~seen.flat[keys])
        fresh = fresh[np.unique(keys[fresh], return_index=True)[1]]
        kept = fresh[np.argsort(abs(routes[fresh, -1] - complex(*GOAL)))[:beam]]
        routes, headings, seen.flat[keys[kept]] = routes[kept], headings[kept], True
        if len(routes) and abs(routes[0, -1] - complex(*GOAL)) < ARRIVAL:
            return np.c_[routes[0].real, routes[0].imag, 0 * routes[0].real][:, :size]
    return None


class Fields:
    """Random fields, each with a clear route from the start to the goal."""

    def __init__(self, body, count, rng):
        found = []
        while len(found) < count:
            centres, radii = draw_field(rng, body)
            if (route := find_route(centres, radii, body)) is not None:
                found.append((centres, radii, route))
        centres, radii, routes = zip(*found, strict=True)
        self.centres, self.radii, self.body = np.array(centres), np.array(radii), body
        longest = max(map(len, routes))
        self.routes = np.array([np.pad(route, ((0, longest - len(route)), (0, 0)), "edge") for route in routes])
        self.scene = Scene(self.centres, self.radii)

    def gaps(self, positions):
        return np.linalg.norm(self.centres - positions[:, None], axis=2) - self.radii - self.body.radius

    def least_gaps(self, path):
        """Over the positions (steps, robots, 2 or 3) of one period."""
        gaps, moved = self.gaps(path[0]), np.linalg.norm(path - path[0], axis=2).max(0)
        least = gaps.min(1)
        robots, balls = near = np.nonzero(gaps <= (least + moved)[:, None])
        distances = np.linalg.norm(path[:, robots] - self.centres[robots, balls], axis=2).min(0)
        np.minimum.at(least, robots, distances - self.radii[near] - self.body.radius)
        return least


def rammer(robot, safety, fields, rng):
    """Goes at full speed for one of the five nearest obstacles, and picks another about every three seconds."""
    system, rows = safety.system, np.arange(len(fields.centres))
    targets = np.full(len(rows), -1)

    def act(x):
        positions, due = x[:, system.region.position], (targets < 0) | (rng.random(len(rows)) < safety.dt / 3)
        targets[due] = np.argsort(fields.gaps(positions)[due])[np.arange(due.sum()), rng.integers(5, size=due.sum())]
        return robot.steer(system, x, fields.centres[rows, targets] - positions, robot.top_speed)

    return act


def seeker(robot, system, fields):
    """Follows the route, and knows nothing of the obstacles."""
    count, points, _ = fields.routes.shape
    rows, reached = np.arange(count), np.zeros(count, int)

    def act(x):
        positions, ahead = x[:, system.region.position], (reached[:, None] + np.arange(8)).clip(max=points - 1)
        distances = np.linalg.norm(fields.routes[rows[:, None], ahead] - positions[:, None], axis=2)
        reached[:] = ahead[rows, distances.argmin(1)]
        targets = fields.routes[rows, (reached + round(LOOKAHEAD / STRIDE)).clip(max=points - 1)]
        return robot.steer(system, x, targets - positions, CRUISE)

    return act


def at_rest(robot, system, positions):
    x = np.tile([robot.rest.get(name, 0.0) for name in system.region.names], (len(positions), 1))
    x[:, system.region.position] = positions
    return x


def admitted_starts(robot, safety, fields, rng):
    """At rest, anywhere that the filter admits."""
    count, _, size = fields.centres.shape
    half, x = np.array([SIDE, SIDE, HEIGHT][:size]) / 2, np.empty((count, len(safety.system.states)))
    waiting = np.arange(count)
    for _ in range(200):
        x[waiting] = at_rest(robot, safety.system, rng.uniform(-half, half, (len(waiting), size)))
        if not len(waiting := waiting[~safety.admits(x[waiting], scene=fields.scene[waiting])]):
            return x
    raise SystemExit(f"the filter admits no start in {len(waiting)} of the scenes")


def hold(system, x, u, push, dt):
    """The states through one period, by the midpoint rule in short steps. The filter's own integrator has no part."""

    def rate(x):
        return system.f(x) + np.einsum("nij,nj->ni", system.g(x), u) + push

    states, step = [x], dt / SUBSTEPS
    for _ in range(SUBSTEPS):
        middle = system.region.settled(states[-1] + step / 2 * rate(states[-1]))
        states.append(system.region.settled(states[-1] + step * rate(middle)))
    return np.array(states)


class Outcome(NamedTuple):
    least_gaps: np.ndarray
    has_violated: np.ndarray
    """Whether it broke the system's own constraint."""
    has_arrived: np.ndarray
    statuses: np.ndarray
    """The number of steps with each."""
    speed: float


def run(safety, fields, x, agent, seconds, rng, *, is_filtered=True, ends_at_goal=False):
    """Every error is at one of its bounds. Noise is drawn anew in each period, and the others about once a second."""
    system, count, dt = safety.system, len(x), safety.dt
    bounds, limits, position = system.errors, system.control_set, system.region.position
    loop, queue = safegym.ControlLoop(safety, plants=count), deque([(limits.low + limits.high) / 2] * bounds.delay)
    least, statuses, way = np.full(count, np.inf), np.zeros(len(FilterStatus), int), 0.0
    has_violated, has_arrived = np.zeros((2, count), bool)
    signs = rng.choice([-1, 1], (count, x.shape[1] + len(limits.low)))
    for _ in range(round(seconds / dt)):
        if not (going := ~has_arrived & ~has_violated & (least >= 0)).any():
            break
        estimate = system.region.settled(x + rng.choice([-1, 1], x.shape) * bounds.noise)
        u = agent(estimate).clip(limits.low, limits.high)
        if is_filtered:
            u[going], status, _ = loop(estimate[going], u[going], going, scene=fields.scene[going])
            statuses += np.bincount(status, minlength=len(statuses))
        queue.append(u)
        signs[rng.random(signs.shape) < dt / 2] *= -1
        delivered = queue.popleft() + signs[:, x.shape[1] :] * bounds.actuators * limits.half_range
        states = hold(system, x, delivered, signs[:, : x.shape[1]] * bounds.disturbance, dt)
        least[going] = np.minimum(least, fields.least_gaps(states[..., position]))[going]
        has_violated |= going & (system.c(states).min(0) < 0)
        way += np.linalg.norm((states[-1] - x)[going][:, position], axis=1).sum()
        x = np.where(going[:, None], states[-1], x)
        if ends_at_goal:
            has_arrived |= (least >= 0) & (np.linalg.norm(x[:, position] - fields.routes[:, -1], axis=1) < ARRIVAL)
    return Outcome(least, has_violated, has_arrived, statuses, way / max(1, statuses.sum()) / dt)


def hostile(args):
    filters = {name: safegym.SafetyFilter(fitted(name, args.uncertain, args.folder)) for name in args.robots}
    print(f"{args.scenes:,} scenes for each robot. A failure is a collision, or a breach of its own constraint.")
    row = table(
        "Robot", "agent", "unfiltered: failures", "collisions", "own constraint broken", "least gap, mm",
        "mean speed, m/s", "% changed", "% BACKUP", "UNSAFE steps", "% arrived", "unfiltered: % arrived",
    )  # fmt: skip
    for name, safety in filters.items():
        robot, system, rng = ROBOTS[name], safety.system, np.random.default_rng(args.seed)
        fields = Fields(system.body, args.scenes, rng)
        anywhere, start = admitted_starts(robot, safety, fields, rng), at_rest(robot, system, fields.routes[:, 0])
        if refused := np.sum(~safety.admits(start, scene=fields.scene)):
            print(f"{name}: {refused} of the goal-seeker's starts are not admitted", file=sys.stderr)
        trials = {
            "held vertices": (partial(RandomAgent, system, rng, 1 / safety.dt, vertices=True), anywhere, args.seconds),
            "rammer": (partial(rammer, robot, safety, fields, rng), anywhere, args.seconds),
            "goal-seeker": (
                partial(seeker, robot, system, fields),
                start,
                2 * fields.routes.shape[1] * STRIDE / CRUISE,
            ),
        }
        for agent, (make, x, seconds) in trials.items():
            seeks = agent == "goal-seeker"
            bare, safe = (
                run(safety, fields, x, make(), seconds, rng, is_filtered=is_filtered, ends_at_goal=seeks)
                for is_filtered in (False, True)
            )
            shares = 100 * safe.statuses / safe.statuses.sum()
            row(
                name, agent, np.sum((bare.least_gaps < 0) | bare.has_violated), np.sum(safe.least_gaps < 0),
                safe.has_violated.sum(), f"{1e3 * safe.least_gaps.min():.1f}", safe.speed,
                100 - shares[FilterStatus.PASSED], shares[FilterStatus.BACKUP], safe.statuses[FilterStatus.UNSAFE],
                *(f"{100 * one.has_arrived.mean():.1f}" if seeks else "" for one in (safe, bare)),
            )  # fmt: skip


def cbfpy_filters(rover, points):
    """cbfpy's filter for the rover, with a second-order barrier for each point, under each of its QP solvers."""
    cbfpy, jax, jnp = import_cbfpy()

    class Config(cbfpy.CBFConfig):
        def f(self, z, points):
            return jnp.array([z[3] * jnp.cos(z[2]), z[3] * jnp.sin(z[2]), 0.0, 0.0])

        def g(self, z, points):
            return jnp.array([[0.0, 0.0], [0.0, 0.0], [0.0, 1.0], [1.0, 0.0]])

        def h_2(self, z, points):
            return jnp.linalg.norm(points - z[:2], axis=1) - rover.body.radius

    for backend in ("qpax", "elastiqp"):
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            config = Config(4, 2, rover.control_set.low, rover.control_set.high, init_args=(points,), backend=backend)
            compiled = jax.jit(cbfpy.CBF.from_config(config).safety_filter)
        yield backend, lambda x, u, points, call=compiled: np.asarray(call(x, u, points))


def rooms(rover, nearest, count, rng):
    """Admitted states, random controls, and 360 points and ranges on walls that are from `nearest` to 3.9 m away."""
    angles, cases = np.arange(360) * math.tau / 360 - math.pi, []
    while len(cases) < count:
        waves = np.sin(np.arange(1, 6) * angles[:, None] + rng.uniform(0, math.tau, 5)) @ rng.random(5)
        ranges = nearest + (3.9 - nearest) * ((waves - waves.min()) / np.ptp(waves)) ** 3
        x, points = np.array([0, 0, 0, rng.uniform(0, 2)]), ranges[:, None] * np.c_[np.cos(angles), np.sin(angles)]
        if rover.admits(x, scene=Scene(points)):
            cases.append((x, rng.uniform(-2, 2, 2), points, ranges))
    return cases


def speed(args):
    rng, lidar = np.random.default_rng(args.seed), {"angle_min": -math.pi, "angle_increment": math.tau / 360}
    rover, relative = safegym.SafetyFilter("Rover"), safegym.SafetyFilter("RelativeUnicycle")

    def among(x, u, points, _):
        rows = np.zeros((len(points), 5))
        rows[:, :2], rows[:, 3] = points, min(x[3], 1.5)
        return relative.among(rows, u * [0.5, 0.3]).control / [0.5, 0.3]

    calls = {
        "Rover, Scene(points)": lambda x, u, points, _: rover(x, u, scene=Scene(points)).control,
        "Rover, Scene.from_scan": lambda x, u, _, ranges: (
            rover(x, u, scene=Scene.from_scan(ranges, x[:3], range_max=8.0, **lidar)).control
        ),
        "RelativeUnicycle, among": among,
    }
    for backend, peer in cbfpy_filters(rover.system, np.ones((360, 2))):
        calls[f"Rover, cbfpy with {backend}"] = lambda x, u, points, _, peer=peer: peer(x, u, points)
    row = table("360 points", "nearest, m", "mean, µs", "median", "99th percentile", "% changed", "mean if changed")
    for nearest in (1.1, 0.4):
        cases = rooms(rover, nearest, args.calls, rng)
        for name, call in calls.items():
            # RelativeUnicycle keeps 1 m from a point, so in a narrower room it has already failed.
            if call is among and nearest < 1:
                continue
            times = np.median([latencies(call, cases) for _ in range(3)], 0) * 1e6
            is_changed = np.array([abs(call(*case) - case[1]).max() > 1e-2 for case in cases])
            figures = times.mean(), np.median(times), np.quantile(times, 0.99), 100 * is_changed.mean()
            row(name, nearest, *figures, times[is_changed].mean() if is_changed.any() else "")

    cloud = rng.uniform(-20, 20, (110_000, 2))
    cloud = cloud[np.linalg.norm(cloud, axis=1) > 1.33][:100_000]
    scene, row = Scene(cloud), table("100,000 points", "status", "Scene and call, ms", "call alone", "cKDTree(points)")
    for name, v in (("slow", 0.5), ("at full speed", 2.0)):
        call = partial(rover, [0, 0, 0, v], [2.0, 0.0])
        each = lambda call=call: call(scene=Scene(cloud)), partial(call, scene=scene), partial(cKDTree, cloud)
        row(name, call(scene=scene).status.name, *side_by_side(each, 0.5) * 1e3)


def ppo(args):
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    from safegym.sb3 import SafetyLogger

    torch.set_num_threads(1)
    print(f"The last three figures are of {args.episodes} deterministic episodes, run as the agent was trained.")
    row = table("PPO on Rover", "steps", "seconds", "collisions in training", "mean return", "arrivals", "collisions")
    for name, wrap in (("unfiltered", lambda env: env), ("filtered", safegym.CBFSafetyWrapper)):
        envs = make_vec_env("safegym/Rover-v0", n_envs=16, seed=args.seed, wrapper_class=wrap)
        model = PPO("MlpPolicy", envs, n_steps=256, batch_size=256, policy_kwargs={"log_std_init": -1}, seed=args.seed)
        log, started = SafetyLogger(), time.perf_counter()
        model.learn(args.steps, log)
        seconds, env = time.perf_counter() - started, wrap(gym.make("safegym/Rover-v0"))
        total, arrivals, collisions = 0.0, 0, 0
        for episode in range(args.episodes):
            (observation, _), done = env.reset(seed=10_000 + episode), False
            while not done:
                observation, reward, *ends, info = env.step(model.predict(observation, deterministic=True)[0])
                total, done = total + float(reward), any(ends)
            arrivals, collisions = arrivals + int(info["is_success"]), collisions + int(info["cost"])
        crashes = int(log.figures["total_cost"])
        row(name, f"{model.num_timesteps:,}", seconds, crashes, total / args.episodes, arrivals, collisions)


if __name__ == "__main__":
    sections = {section.__name__: section for section in (hostile, speed, ppo)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="+", choices=sections)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--robots", nargs="+", choices=ROBOTS, default=["Car", "QuadrotorForest"], help="Drone is 3-D")
    parser.add_argument("--uncertain", action="store_true", help="with actuator errors, pushes, noise and a delay")
    parser.add_argument("--scenes", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=10.0, help="of each hostile episode")
    parser.add_argument("--folder", type=Path, default=Path("runs/scenes"), help="where fitted CBFs are kept")
    parser.add_argument("--calls", type=int, default=300, help="that are timed")
    parser.add_argument("--steps", type=int, default=300_000, help="of PPO")
    parser.add_argument("--episodes", type=int, default=100, help="of PPO's final evaluation")
    arguments = parser.parse_args()
    print(machine())
    for chosen in arguments.sections:
        sections[chosen](arguments)
