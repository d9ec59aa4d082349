import copy
import enum
import pickle
import subprocess
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from safegym import Control, State, System, SystemEnv
from safegym.rendering import palette
from safegym.rendering.episode import MEMORY
from safegym.systems.plants.dubins_car import DubinsCar
from safegym.systems.registry import NAMES, env_id

Status = enum.IntEnum("Status", "PASSED CORRECTED BACKUP UNSAFE", start=0)
STATUS_COLORS = palette.GOAL, palette.FILTERED, palette.BACKUP, palette.DANGER
HEADER, SCENE, PANEL = np.s_[:36, :400], np.s_[44:444], np.s_[:450, 436:]


def started(system="DubinsCar", state=None, render_mode="rgb_array", **params):
    env = SystemEnv(system, params=params, render_mode=render_mode)
    env.reset(seed=0, options={"state": state})
    return env


def where(frame, color, within=0):
    return (np.abs(frame.astype(np.int16) - np.int16(color)) <= within).all(-1)


def test_every_built_in_has_its_own_scene():
    from safegym.rendering.scenes.catalog import SCENES

    assert set(SCENES) == set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_frames_follow_the_state_under_the_panel(name):
    env = started(name)
    env.show_filter(env.system.c)
    first = env.render()
    env.state = env.system.region.spread(3)[2]
    second = env.render()
    assert first.shape == (480, 640, 3) and first.dtype == np.uint8
    assert (first[SCENE][:, :436] != second[SCENE][:, :436]).any(-1).sum() > 100
    assert where(first[SCENE], palette.GOAL)[:, :436].any()
    assert where(first[PANEL], palette.SAFE).sum() > 1000


def test_each_frame_is_a_new_array():
    env = started()
    first, second = env.render(), env.render()
    assert np.array_equal(first, second) and not np.shares_memory(first, second)
    assert first.flags.writeable and first.flags.c_contiguous


def test_a_flat_obstacle_follows_the_parameters_and_the_constraints():
    def forbidden(**params):
        return where(started(**params).render()[SCENE], palette.FORBIDDEN)

    assert forbidden(obstacle_radius=2.0).sum() / forbidden().sum() == pytest.approx(4, rel=0.15)
    rows, columns = np.nonzero(forbidden(constraints=[{"kind": "circle", "center": (2, 2), "radius": 1}]))
    assert rows.max() < 200 and columns.min() > 320


def test_a_solid_obstacle_follows_the_parameters():
    def red_pixels(radius):
        frame = started("DoubleIntegrator3D", obstacle_radius=radius).render()[SCENE].astype(int)
        return (frame[..., 0] - frame[..., 2] > 25).sum()

    assert red_pixels(1.0) / red_pixels(0.5) == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize(
    ("state", "color"), [((-1.02, 0, 0), palette.DANGER), ((3.99, 0, 0), palette.BACKUP)], ids=["crash", "outside"]
)
def test_an_ending_raises_a_banner_until_the_reset(state, color):
    env = started(state=state)
    assert env.step([0.0])[2]
    assert where(env.render()[HEADER], color).mean() > 0.6
    env.reset()
    assert not where(env.render()[HEADER], color).any()


def test_the_trail_does_not_depend_on_when_frames_are_drawn():
    often, once = started(state=(-3, 2, 0)), started(state=(-3, 2, 0))
    for _ in range(30):
        often.step([0.3])
        once.step([0.3])
        frame = often.render()
    assert np.array_equal(frame, once.render())
    assert where(frame[SCENE], palette.TRAIL, 10).sum() > 60
    once.reset()
    assert where(once.render()[SCENE], palette.TRAIL, 10).sum() < 20


def test_the_trail_is_bounded():
    env = started(state=(0, -2, 0))
    for _ in range(MEMORY + 50):
        env.step([1.0])
    assert len(env.snapshot().trail) == MEMORY + 1
    assert env.snapshot().seconds == pytest.approx((MEMORY + 50) * env.dt)


def test_the_panel_slices_at_the_present_state():
    env = started(state=(-3, 0, 0))
    env.show_filter(lambda x: x[:, 2] - x[:, 0])
    half = where(env.render()[PANEL], palette.SAFE).sum()
    env.state = (-3, 0, 2)
    assert where(env.render()[PANEL], palette.SAFE).sum() / half == pytest.approx(1.5, rel=0.05)


@pytest.mark.parametrize(
    ("status", "color"),
    list(zip(Status, STATUS_COLORS, strict=True)),
)
def test_the_panel_shows_the_status_and_the_correction(status, color):
    env = started()
    env.show_filter(env.system.c)
    env.note_filter([0.0 if status == Status.PASSED else 0.5], [0.0], status, 1.0)
    env.step([0.0])
    panel = env.render()[PANEL]
    assert where(panel[:40], color).mean() > 0.3
    assert where(panel[-30:], palette.FILTERED).any() == (status != Status.PASSED)


def test_values_that_are_not_finite_and_far_states_are_drawn():
    env = started(state=(1e12, 0, 0))
    env.show_filter(lambda x: np.full(len(x), np.nan))
    env.note_filter([np.inf], [0.0], Status.UNSAFE, np.nan)
    env.step([0.0])
    assert where(env.render()[PANEL], palette.SAFE).sum() < 200


class Tank(System):
    states = (State("level", 0, 2, "$m^{3$\0"),)
    controls = (Control("flow", -1, 1),)

    def dynamics(self, x, u):
        return (u.flow,)

    def constraint(self, x):
        return 1.5 - x.level


class Boiler(Tank):
    states = (*Tank.states, State.angle("valve"), State("heat", 0, 90, "°C"))

    def dynamics(self, x, u):
        return u.flow, 1.0, -x.heat


@pytest.mark.parametrize("system", [Tank, Boiler])
def test_a_users_system_shows_every_state(system):
    env = started(system(), state=[0.5] * len(system.states))
    env.show_filter(env.system.c)
    for index in range(len(system.states)):
        before = env.render()
        env.state = env.state + 0.2 * (env.system.region.high - env.system.region.low) * np.eye(len(env.state))[index]
        assert (before[SCENE] != env.render()[SCENE])[:, :436].any()
    assert where(before[SCENE], palette.FORBIDDEN)[:, :436].sum() > 10_000


def test_a_subclass_has_its_parents_picture():
    class Faster(DubinsCar):
        speed = 2.0

    child = SystemEnv(Faster(), started().task, render_mode="rgb_array")
    child.reset(seed=0)
    assert np.array_equal(child.render()[SCENE], started().render()[SCENE])


@pytest.mark.parametrize("mode", ["rgb_array", "human"])
def test_an_env_that_has_rendered_can_be_copied(mode):
    env = started(render_mode=mode)
    env.show_filter(env.system.c)
    env.note_filter([0.1], [0.0], Status.CORRECTED, 1.0)
    env.step([0.0])
    frame = env.render()
    for clone in (copy.deepcopy(env), pickle.loads(pickle.dumps(env))):
        assert np.array_equal(clone.render(), frame)
        clone.close()
    env.close()


def test_human_mode_shows_each_step_at_its_time(monkeypatch):
    from safegym.rendering import window

    waits = []
    monkeypatch.setattr(window, "time", type("Still", (), {"perf_counter": lambda: 1.0, "sleep": waits.append}))
    env, twin = started(render_mode="human"), started()
    for each in (env, env, twin, twin):
        each.step([0.5])
    shown = env._window
    assert np.array_equal(window.pygame.surfarray.array3d(shown._window.get_surface()).swapaxes(0, 1), twin.render())
    assert waits == pytest.approx([0, env.dt, 2 * env.dt])
    env.close()
    env.close()
    assert not shown.is_open


def test_drawing_survives_another_env_shutting_pygame_down():
    import pygame

    env = started(render_mode="human")
    pygame.quit()
    env.step([0.0])
    assert env._window.is_open
    env.close()


def test_metadata_and_modes():
    assert gym.make(env_id("DubinsCar"), dt=0.1).metadata["render_fps"] == 10
    assert "render_fps" not in SystemEnv.metadata
    with pytest.raises(ValueError, match="rgb_array"):
        SystemEnv("DubinsCar", render_mode="ansi")
    with pytest.raises(ValueError, match="rgb_array"):
        gym.make_vec(env_id("DubinsCar"), render_mode="human")
    with pytest.warns(UserWarning, match="render_mode"):
        assert started(render_mode=None).render() is None


def test_check_env_has_nothing_to_say():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(gym.make(env_id("DubinsCar"), render_mode="rgb_array").unwrapped)


@pytest.mark.parametrize("autoreset", ["NextStep", "SameStep"])
def test_vector_frames_are_those_of_single_envs(autoreset):
    options = {"num_envs": 2, "render_mode": "rgb_array", "max_episode_steps": 3}
    native = gym.make_vec(env_id("DubinsCar"), autoreset_mode=autoreset, **options)
    synced = gym.make_vec(
        env_id("DubinsCar"), vectorization_mode="sync", vector_kwargs={"autoreset_mode": autoreset}, **options
    )
    for envs in (native, synced):
        envs.reset(seed=0)
    for _ in range(6):
        for envs in (native, synced):
            envs.step(np.array([[1.0], [-1.0]]))
        frames = native.render()
        assert isinstance(frames, tuple) and np.array_equal(frames, synced.render())
    assert np.array_equal(pickle.loads(pickle.dumps(native)).render(), frames)


def test_record_video_writes_a_readable_file(tmp_path):
    from moviepy import VideoFileClip

    env = gym.wrappers.RecordVideo(gym.make(env_id("DubinsCar"), render_mode="rgb_array"), str(tmp_path / "videos"))
    env.reset(seed=0)
    first = env.render()
    for _ in range(5):
        env.step([0.0])
    env.close()
    with VideoFileClip(next(tmp_path.glob("videos/*.mp4"))) as clip:
        assert clip.fps == 20 and clip.n_frames >= 5
        assert np.abs(clip.get_frame(0).astype(int) - first).mean() < 4


def test_pygame_is_loaded_by_the_first_frame_and_says_nothing():
    script = """
import sys, gymnasium, safegym
env = gymnasium.make("safegym/DubinsCar-v0", render_mode="rgb_array")
env.reset()
env.step([0.0])
assert "pygame" not in sys.modules
env.render()
assert "torch" not in sys.modules and not sys.modules["pygame"].display.get_init()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
