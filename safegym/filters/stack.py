"""Make sure that what the filter sends is what the plant gets."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium import wrappers

_CHANGE_ACTIONS = (
    gym.ActionWrapper,
    gym.vector.VectorActionWrapper,
    wrappers.MaxAndSkipObservation,
    wrappers.RepeatAction,
    wrappers.AtariPreprocessing,
)
_ADVICE = "so the plant would not get what the filter checked. Put it outside: Wrapper(CBFSafetyWrapper(env))."


def layers(env: Any) -> Iterator[Any]:
    """The wrappers around an env, outermost first, and those of a SyncVectorEnv's envs."""
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield env
        env = env.env
    for member in env.envs if isinstance(env, gym.vector.SyncVectorEnv) else ():
        yield from layers(member)


def refuse_action_wrappers(env: Any) -> None:
    """Refuse the wrappers that are known to change or repeat actions. `check_receipt` catches the rest."""
    for layer in layers(env):
        if isinstance(layer, _CHANGE_ACTIONS) or layer.action_space != layer.env.action_space:
            raise ValueError(f"the inner wrapper {type(layer).__name__} changes or repeats actions, {_ADVICE}")


def check_receipt(one_step: bool, same_action: bool) -> None:
    """Raise unless the plant took exactly one step, and took it with the action sent."""
    if not one_step:
        raise ValueError(f"an inner wrapper repeats or drops steps, {_ADVICE}")
    if not same_action:
        raise ValueError(f"an inner wrapper changes actions, {_ADVICE}")


class Tap(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Sits directly on somebody else's env, and notes what reaches it."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self.steps, self.last_action = 0, None

    def step(self, action: Any) -> Any:
        self.steps, self.last_action = self.steps + 1, action
        return self.env.step(action)

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec

    @classmethod
    def under(cls, env: gym.Wrapper[Any, Any, Any, Any]) -> "Tap":
        """Insert one below all of an env's wrappers."""
        *_, innermost = layers(env)
        if not isinstance(innermost, cls):
            innermost.env = cls(innermost.env)
            return innermost.env
        return innermost
