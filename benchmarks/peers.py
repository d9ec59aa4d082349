"""The filter beside cbfpy with the same network, and solve_qp beside cvxpylayers."""

import contextlib
import io
import os
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from timing import latencies, side_by_side, table

import safegym
from safegym.agents.hostile import RandomAgent
from safegym.codegen import executors
from safegym.filters import solve_qp

ROWS, SINGLES = 4096, 500


def import_cbfpy():
    """With the settings of JAX that it advises, which make its single calls a fifth quicker."""
    os.environ |= {"XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false", "JAX_ENABLE_X64": "1"}
    with warnings.catch_warnings(action="ignore"):
        import cbfpy
    import jax

    return cbfpy, jax, jax.numpy


def cbfpy_filters(cbf):
    """cbfpy's filter for one state and for a batch, with each of its QP solvers."""
    cbfpy, jax, jnp = import_cbfpy()
    system, tuning, limits = cbf.system, cbf.tuning, cbf.system.control_set
    plant = {name: getattr(jnp, name) for name in executors.ARITIES if hasattr(jnp, name)}
    plant |= {"select": lambda switch, a, b: jnp.where(switch > 0, a, b)}
    exec(system.equations.plant_source + cbf.inputs.source("features"), plant)
    *hidden, last = [
        (jnp.array(layer.weight.detach().numpy()), jnp.array(layer.bias.detach().numpy())) for layer in cbf.layers
    ]
    weights = jnp.array(limits.half_range**-2)

    class Config(cbfpy.CBFConfig):
        def f(self, z):
            return jnp.array(plant["drift"](z))

        def g(self, z):
            return jnp.array(plant["gains"](z)).reshape(self.n, self.m)

        def h_1(self, z):
            activation = jnp.array(plant["features"](z), jnp.float32)
            for weight, bias in hidden:
                activation = jnp.sin(weight @ activation + bias)
            residual = cbf.scale * jax.nn.softplus(cbf.beta * (last[0] @ activation + last[1])) / cbf.beta
            return plant["constraint"](z) - residual - tuning.margin

        def alpha(self, h):
            return tuning.alpha * h

        def P(self, z, u_des):
            return 2 * jnp.diag(weights)

        def q(self, z, u_des):
            return -2 * weights * u_des

    for backend in ("qpax", "elastiqp"):
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            peer = cbfpy.CBF.from_config(
                Config(len(system.states), len(system.controls), limits.low, limits.high, backend=backend)
            )
        one = jax.jit(lambda x, u, peer=peer: peer.safety_filter(x, u))
        many = jax.jit(jax.vmap(one))
        yield (lambda x, u, one=one: np.asarray(one(x, u))), (lambda x, u, many=many: np.asarray(many(x, u)))


def held_random_episodes(env_id, cbf, steps=200, envs=64):
    """The states and wanted controls of filtered episodes, with controls held for about 1 s."""
    wrapped = safegym.VectorCBFSafetyWrapper(gym.make_vec(env_id, envs, autoreset_mode="SameStep"), cbf)
    plant, seen = wrapped.unwrapped, []
    agent = RandomAgent(plant.system, np.random.default_rng(0), 1 / plant.dt)
    wrapped.reset(seed=0)
    for _ in range(steps):
        seen.append((plant.state, agent(plant.state)))
        wrapped.step(plant.to_action(seen[-1][1]))
    return map(np.vstack, zip(*seen, strict=True))


def call_each(call, arguments):
    for each in arguments:
        call(*each)


def filters(plants):
    print("\nMicroseconds for each row. The ratios are to the faster of cbfpy's solvers.")
    row = table(
        "System", "rows", "cbfpy, qpax", "cbfpy, elastiqp", "plain QP", "default", "plain, times faster",
        "default, times faster", "99th percentile", "worst", "worst when UNSAFE", "period",
    )  # fmt: skip
    for env_id, cbf in plants:
        rng, (x, u) = np.random.default_rng(0), held_random_episodes(env_id, cbf)
        chosen = rng.permutation(len(x))[:ROWS]
        x, u = x[chosen], u[chosen]
        plain, default = safegym.SafetyFilter(cbf, verify=False), safegym.SafetyFilter(cbf)
        ones, manys = zip(*cbfpy_filters(cbf), (plain, plain), (default, default), strict=True)
        gap = np.abs((manys[1](x, u) - plain(x, u).control) / cbf.system.control_set.half_range).max(1)
        if np.quantile(gap, 0.9) > 0.02:
            raise SystemExit(f"{env_id}: cbfpy's controls differ from ours, so the comparison would not be fair")

        calls, anywhere = list(zip(x, u, strict=True)), cbf.system.region.sample(ROWS, rng)
        lost = [(state, u[0]) for state in anywhere[~default.admits(anywhere)][:300]]
        times = latencies(default, calls) * 1e6
        tail = np.quantile(times, 0.99), times.max(), latencies(default, lost).max() * 1e6, default.dt * 1e6
        singly = side_by_side([partial(call_each, call, calls[:SINGLES]) for call in ones]) / SINGLES * 1e6
        batched = side_by_side([partial(call, x, u) for call in manys]) / ROWS * 1e6
        for rows, figures, more in ((1, singly, tail), (ROWS, batched, [""] * len(tail))):
            row(cbf.system.name, rows, *figures, *(figures[:2].min() / figures[2:]), *more)


def differentiable_qp(controls=4):
    import cvxpy as cp
    from cvxpylayers.torch import CvxpyLayer

    v, wanted, a, b = cp.Variable(controls), cp.Parameter(controls), cp.Parameter(controls), cp.Parameter()
    problem = cp.Problem(cp.Minimize(cp.sum_squares(v - wanted)), [a @ v + b >= 0, v >= -1, v <= 1])
    layer = CvxpyLayer(problem, [wanted, a, b], [v])
    row = table("Batch, forward and backward", "cvxpylayers, ms", "solve_qp, ms", "times faster")
    for batch in (1, 256, ROWS):
        u, slopes = torch.rand(2, batch, controls, generator=torch.Generator().manual_seed(0)) * 2 - 1
        arguments = [part.requires_grad_() for part in (u, slopes, -0.3 * slopes.abs().sum(1))]
        theirs, ours = side_by_side(
            [
                lambda arguments=arguments: layer(*arguments)[0].sum().backward(),
                lambda arguments=arguments: solve_qp(*arguments, -1.0, 1.0).sum().backward(),
            ],
            budget=2.0,
        )
        row(batch, theirs * 1e3, ours * 1e3, theirs / ours)
