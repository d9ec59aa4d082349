"""Make sure that what the filter sends is what the plant gets."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import gymnasium as gym

_CHANGES_ACTIONS = "changes or repeats actions, so the plant would not get what the filter checked"
_CONVERTS_ARRAYS = "converts arrays, and the filter works in NumPy"
# By name, since some need optional libraries to be imported, and a worker process can only tell their names.
_BELONG_OUTSIDE = {
    **dict.fromkeys(("ActionWrapper", "VectorActionWrapper", "ClipAction", "RescaleAction"), _CHANGES_ACTIONS),
    **dict.fromkeys(("MaxAndSkipObservation", "RepeatAction", "AtariPreprocessing"), _CHANGES_ACTIONS),
    **dict.fromkeys(("ArrayConversion", "NumpyToTorch"), _CONVERTS_ARRAYS),
    "Autoreset": "starts episodes without the filter's knowledge",
    "DictInfoToList": "turns the info into a list before the filter has added to it",
}


def layers(env: Any) -> Iterator[Any]:
    """The wrappers around an env, outermost first, and those of a SyncVectorEnv's envs."""
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield env
        env = env.env
    for member in env.envs if isinstance(env, gym.vector.SyncVectorEnv) else ():
        yield from layers(member)


def _misplaced(name: str, fault: str, is_vector: bool) -> ValueError:
    filtered = "VectorCBFSafetyWrapper(envs)" if is_vector else "CBFSafetyWrapper(env)"
    return ValueError(f"the inner wrapper {name} {fault}. Put it outside: {name}({filtered}).")


def _refuse_kinds(name: str, kinds: Iterable[str], is_vector: bool) -> None:
    for kind in kinds:
        if kind in _BELONG_OUTSIDE:
            raise _misplaced(name, _BELONG_OUTSIDE[kind], is_vector)


def refuse_inner_wrappers(env: Any) -> None:
    """Refuse the wrappers that are known not to work inside the filter. `check_delivery` catches the rest."""
    for layer in layers(env):
        name, is_vector = type(layer).__name__, isinstance(layer, gym.vector.VectorWrapper)
        _refuse_kinds(name, (kind.__name__ for kind in type(layer).__mro__), is_vector)
        if layer.action_space != layer.env.action_space:
            raise _misplaced(name, _CHANGES_ACTIONS, is_vector)
    if isinstance(env.unwrapped, gym.vector.AsyncVectorEnv):
        for name in re.findall(r"<(\w+)(?=<)", "".join(env.unwrapped.call("__str__"))):
            _refuse_kinds(name, [name], is_vector=False)


def check_started(least_steps: int) -> None:
    if least_steps < 0:
        raise gym.error.ResetNeeded("call reset before action_masks")


def check_delivery(one_step: bool, same_action: bool) -> None:
    """Raise unless the plant took exactly one step, and took it with the action sent."""
    if not (one_step and same_action):
        fault = "changes actions" if one_step else "repeats or drops steps, or resets the env"
        raise ValueError(
            f"an inner wrapper {fault}, so the plant would not get what the filter checked. "
            "Put it outside: Wrapper(CBFSafetyWrapper(env))."
        )
