"""Train a torch policy by gradient descent through CBFLayer and the dynamics, then deploy it behind the wrapper."""

import argparse

import gymnasium as gym
import torch

import safegym

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--iterations", type=int, default=120)
iterations = parser.parse_args().iterations

torch.manual_seed(0)
torch.set_num_threads(1)
env = safegym.CBFSafetyWrapper(gym.make("safegym/DoubleIntegrator2D-v0", normalize_actions=False))
system, goal = env.unwrapped.system, torch.tensor(list(env.unwrapped.goal.values()))
layer = safegym.CBFLayer("DoubleIntegrator2D")
policy = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2), torch.nn.Tanh())
optimiser = torch.optim.Adam(policy.parameters(), lr=1e-2)


def episode_return():
    (observation, _), total, done = env.reset(seed=0), 0.0, False
    while not done:
        observation, reward, terminated, truncated, info = env.step(policy(torch.tensor(observation)).detach().numpy())
        total, done = total + reward, terminated or truncated
    return f"return {total:.1f}, violations {info['episode_cost']:.0f}"


print("before:", episode_return())
for _ in range(iterations):
    x = (2 * torch.rand(256, 4) - 1) * torch.tensor([3.5, 3.5, 1.0, 1.0])
    x, loss = x[layer.cbfs[0](x) > 0], 0.0
    for _ in range(20):
        # Where the controls barely move V, the QP's gradient in x is huge and would drown the rest.
        u = layer(x.detach(), policy(x))
        x = x + 0.15 * (system.f(x) + (system.g(x) @ u[..., None])[..., 0])
        loss = loss + (x[:, :2] + 0.5 * x[:, 2:] - goal).norm(dim=1).mean() + 3 * (x[:, 2:].abs() - 1.3).relu().mean()
    optimiser.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
    optimiser.step()
print("after: ", episode_return())
