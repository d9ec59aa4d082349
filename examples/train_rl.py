"""Train Stable-Baselines3's PPO or SAC under the filter, then try the policy with and without it.

python examples/train_rl.py --env InvertedPendulum --algorithm ppo --steps 50000 [--no-filter] [--penalty 0.5]
"""

import argparse
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

import safegym


class Log(BaseCallback):
    """(step, return, violated) for each training episode."""

    def __init__(self):
        super().__init__()
        self.episodes = []

    def _on_step(self):
        # The monitor sits inside the wrapper, so these returns leave out the penalty.
        ended = [info for info in self.locals["infos"] if "episode" in info]
        self.episodes += [(self.num_timesteps, float(info["episode"]["r"]), info["cost"]) for info in ended]
        return True


def evaluate(model, env, episodes):
    returns, violations = np.zeros(episodes), 0
    for episode in range(episodes):
        (observation, _), done = env.reset(seed=1000 + episode), False
        while not done:
            observation, reward, terminated, truncated, info = env.step(
                model.predict(observation, deterministic=True)[0]
            )
            returns[episode] += reward
            done = terminated or truncated
        violations += int(info["cost"])
    return {"return": round(returns.mean(), 1), "violations": violations, "episodes": episodes}


def train(name, algorithm, steps, filtered=True, penalty=0.0, seed=0, episodes=20, episode_steps=None):
    torch.set_num_threads(1)
    env_id = f"safegym/{name}-v0"
    wrapping = {"wrapper_class": safegym.CBFSafetyWrapper, "wrapper_kwargs": {"penalty": penalty}} if filtered else {}
    envs = make_vec_env(
        env_id,
        n_envs=16 if algorithm == "ppo" else 4,
        seed=seed,
        env_kwargs={"max_episode_steps": episode_steps},
        **wrapping,
    )
    if algorithm == "ppo":
        options = {"n_steps": 128, "batch_size": 256, "n_epochs": 6, "learning_rate": 1e-3, "gamma": 0.98}
        model = PPO("MlpPolicy", envs, policy_kwargs={"log_std_init": -0.7}, seed=seed, **options)
    else:
        model = SAC("MlpPolicy", envs, learning_rate=2e-3, gamma=0.98, policy_kwargs={"net_arch": [64, 64]}, seed=seed)
    log = Log()
    model.learn(steps, log)
    return {
        "training_violations": int(sum(cost for *_, cost in log.episodes)),
        "with_filter": evaluate(model, safegym.CBFSafetyWrapper(gym.make(env_id)), episodes),
        "without_filter": evaluate(model, gym.make(env_id), episodes),
        "episodes": log.episodes,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="InvertedPendulum")
    parser.add_argument("--algorithm", choices=("ppo", "sac"), default="ppo")
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--no-filter", action="store_true")
    parser.add_argument("--penalty", type=float, default=0.0, help="on the filter's squared correction")
    parser.add_argument("--episode-steps", type=int, help="a shorter time limit for the training episodes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--episodes", type=int, default=20, help="of each final evaluation")
    parser.add_argument("--log", type=Path, help="a JSON file for the results and the learning curve")
    args = parser.parse_args()
    result = train(
        args.env,
        args.algorithm,
        args.steps,
        not args.no_filter,
        args.penalty,
        args.seed,
        args.episodes,
        args.episode_steps,
    )
    if args.log:
        args.log.write_text(json.dumps(result))
    print(json.dumps({key: value for key, value in result.items() if key != "episodes"}))
