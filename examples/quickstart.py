"""A random agent flies the quadrotor in its room, with and without the filter."""

import gymnasium as gym

import safegym

for name, env in [
    ("unfiltered", gym.make("safegym/QuadrotorRoom-v0")),
    ("filtered", safegym.CBFSafetyWrapper(gym.make("safegym/QuadrotorRoom-v0"))),
]:
    env.reset(seed=0)
    env.action_space.seed(0)
    steps, done = 0, False
    while not done:
        _, _, terminated, truncated, info = env.step(env.action_space.sample())
        steps, done = steps + 1, terminated or truncated
    print(f"{name}: {'crashed after' if info['cost'] else 'flew for'} {steps * env.unwrapped.dt:.1f} s")
