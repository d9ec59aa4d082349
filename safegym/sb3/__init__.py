"""Parts for Stable-Baselines3. This package needs the `rl` extra."""

try:
    import stable_baselines3  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"safegym.sb3 needs Stable-Baselines3 ({error}): pip install stable-baselines3") from None

from safegym.sb3.features import RobotFrame, robot_frame
from safegym.sb3.logger import SafetyLogger
from safegym.sb3.vec_env import AsVecEnv

__all__ = ["AsVecEnv", "RobotFrame", "SafetyLogger", "robot_frame"]
