"""Train Stable-Baselines3's PPO or SAC under the filter, then try the policy with and without it.

python examples/train_rl.py --env QuadrotorRoom [--algorithm sac] [--steps 100000] [--no-filter] [--penalty 0.5]
"""

import argparse
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

import safegym
from safegym.sb3 import AsVecEnv, robot_frame

STEPS = {"ppo": 800_000, "sac": 20_000}
DISCOUNT = 0.98


class Log(BaseCallback):
    """(step, return, violated) for each training episode."""

    def __init__(self):
        super().__init__()
        self.episodes = []

    def _on_step(self):
        ended = [info for info in self.locals["infos"] if "episode" in info]
        self.episodes += [(self.num_timesteps, float(info["episode"]["r"]), info["cost"]) for info in ended]
        return True


def make_envs(name, count, safety=None, episode_steps=None):
    """`safety` holds the wrapper's options; with None there is no filter."""
    env_id, mode = f"safegym/{name}-v0", {"autoreset_mode": "SameStep"}
    options = mode if gym.spec(env_id).vector_entry_point else {"vector_kwargs": mode}
    envs = gym.make_vec(env_id, count, max_episode_steps=episode_steps, **options)
    # Inside the filter, so that the returns leave out the penalty.
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
    return envs if safety is None else safegym.VectorCBFSafetyWrapper(envs, **safety)


def evaluate(policy, envs, seed=1000):
    """One episode in each row. `policy` maps observations to actions."""
    (observations, _), going = envs.reset(seed=seed), np.ones(envs.num_envs, bool)
    totals = np.zeros(4)
    while going.any():
        observations, _, terminated, truncated, info = envs.step(policy(observations))
        if (ended := going & (terminated | truncated)).any():
            last, episode = info["final_info"], info["episode"]
            interventions = last.get("episode_interventions", np.zeros(envs.num_envs))
            totals += [column[ended].sum() for column in (episode["r"], last["cost"], interventions, episode["l"])]
            going &= ~ended
    reward, violations, interventions, steps = totals
    return {
        "return": round(reward / envs.num_envs, 1),
        "violations": int(violations),
        "intervened": round(interventions / steps, 3),
        "episodes": envs.num_envs,
    }


def learn(name, algorithm, steps, safety, seed=0, episode_steps=None):
    """The trained policy, and its training episodes."""
    torch.set_num_threads(1)
    envs = make_envs(name, 64 if algorithm == "ppo" else 4, safety, episode_steps)
    features = robot_frame(gym.make(f"safegym/{name}-v0"))
    if algorithm == "ppo":
        # The filter overrides many of a novice's actions. Wide exploration gets through it, and a short trace
        # keeps the filter's later doings out of an action's advantage.
        options = {"n_steps": 32, "batch_size": 512, "n_epochs": 6, "gae_lambda": 0.8, "ent_coef": 0.003}
        scaled, rate = VecNormalize(AsVecEnv(envs), norm_obs=False, gamma=DISCOUNT), LinearSchedule(2e-3, 0, 1)
        model = PPO("MlpPolicy", scaled, rate, gamma=DISCOUNT, policy_kwargs=features, seed=seed, **options)
    else:
        layers = features | {"net_arch": [64, 64]}
        model = SAC("MlpPolicy", AsVecEnv(envs), 2e-3, gamma=DISCOUNT, policy_kwargs=layers, seed=seed)
    model.learn(steps or STEPS[algorithm], log := Log())
    return lambda observations: model.predict(observations, deterministic=True)[0], log.episodes


def train(name, algorithm="ppo", steps=None, filtered=True, penalty=0.0, seed=0, episodes=20, episode_steps=None):
    policy, log = learn(name, algorithm, steps, {"penalty": penalty} if filtered else None, seed, episode_steps)
    return {
        "training_violations": int(sum(cost for *_, cost in log)),
        "with_filter": evaluate(policy, make_envs(name, episodes, safety={})),
        "without_filter": evaluate(policy, make_envs(name, episodes)),
        "episodes": log,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="InvertedPendulum")
    parser.add_argument("--algorithm", choices=("ppo", "sac"), default="ppo")
    parser.add_argument("--steps", type=int, help=f"by default {STEPS}")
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
