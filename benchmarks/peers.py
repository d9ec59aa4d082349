"""The filter beside cbfpy with the same network, and solve_qp beside cvxpylayers."""

import contextlib
import io
import os
import warnings

import gymnasium as gym
import numpy as np
import torch
from timing import latencies, seconds, table

import safegym
from safegym.agents.hostile import RandomAgent
from safegym.filters import solve_qp
from safegym.systems import executors

ROWS = 4096


def cbfpy_filters(cbf):
    """cbfpy's filter for one state and for a batch, with each of its QP solvers, under its advised settings."""
    os.environ.setdefault("JAX_ENABLE_X64", "1")
    import jax
    import jax.numpy as jnp

    with warnings.catch_warnings(action="ignore"):
        import cbfpy

    system, tuning, limits = cbf.system, cbf.tuning, cbf.system.control_set
    plant = {name: getattr(jnp, name) for name in executors.FUNCTION_NAMES if hasattr(jnp, name)}
    plant |= {"jit": lambda function: function, "select": lambda switch, a, b: jnp.where(switch > 0, a, b)}
    exec(system.equations.plant_source + system.equations.barrier_source, plant)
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
        with contextlib.redirect_stdout(io.StringIO()):
            peer = cbfpy.CBF.from_config(
                Config(len(system.states), len(system.controls), limits.low, limits.high, backend=backend)
            )
        one = jax.jit(lambda x, u, peer=peer: peer.safety_filter(x, u))
        many = jax.jit(jax.vmap(one))
        yield (lambda x, u, one=one: np.asarray(one(x, u))), (lambda x, u, many=many: np.asarray(many(x, u)))


def held_random_episodes(name, steps=200, envs=64):
    """The states and wanted controls of filtered episodes, with controls held for about 1 s."""
    wrapped = safegym.VectorCBFSafetyWrapper(gym.make_vec(f"safegym/{name}-v0", envs, autoreset_mode="SameStep"))
    plant, seen = wrapped.unwrapped, []
    agent = RandomAgent(plant.system, np.random.default_rng(0), 1 / plant.dt)
    wrapped.reset(seed=0)
    for _ in range(steps):
        seen.append((plant.state, agent(plant.state)))
        wrapped.step(plant.to_action(seen[-1][1]))
    return map(np.vstack, zip(*seen, strict=True))


def filters(names):
    row = table(
        "System", "rows", "cbfpy, qpax", "cbfpy, elastiqp", "plain QP", "default", "99th percentile", "worst",
        "times faster than the faster cbfpy: plain, default",
    )  # fmt: skip
    for name in names:
        cbf, (x, u) = safegym.load_cbf(name), held_random_episodes(name)
        chosen = np.random.default_rng(0).permutation(len(x))[:ROWS]
        x, u = x[chosen], u[chosen]
        calls = list(zip(x, u, strict=True))
        plain, default = safegym.SafetyFilter(cbf, verify=False), safegym.SafetyFilter(cbf)
        peers = list(cbfpy_filters(cbf))
        gap = np.abs(cbf.system.control_set.half_range**-1 * (peers[1][1](x, u) - plain(x, u).control)).max(1)
        if np.quantile(gap, 0.9) > 0.02:
            raise SystemExit(f"{name}: cbfpy's controls differ from ours, so the comparison would not be fair")
        times = latencies(default, calls) * 1e6
        one = [latencies(call, calls).mean() * 1e6 for call in (peers[0][0], peers[1][0], plain)] + [times.mean()]
        batched = (peers[0][1], peers[1][1], plain, default)
        many = [seconds(lambda call=call, x=x, u=u: call(x, u)) / ROWS * 1e6 for call in batched]
        for rows, figures, tail in ((1, one, (np.quantile(times, 0.99), times.max())), (ROWS, many, ("", ""))):
            row(name, rows, *figures, *tail, ", ".join(f"{min(figures[:2]) / ours:.1f}" for ours in figures[2:]))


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
        theirs = seconds(lambda arguments=arguments: layer(*arguments)[0].sum().backward(), 1.0)
        ours = seconds(lambda arguments=arguments: solve_qp(*arguments, -1.0, 1.0).sum().backward())
        row(batch, theirs * 1e3, ours * 1e3, theirs / ours)
