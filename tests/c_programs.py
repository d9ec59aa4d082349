"""An exported filter in a C program, on this processor or an emulated one, and how it compares with Python's."""

import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np

from safegym import ControlLoop, FilterResult
from safegym.agents.hostile import random_controls
from safegym.codegen import targets
from safegym.evaluation import closed_loop
from safegym.evaluation.clutter import Clutter
from safegym.export import c

HERE = Path(__file__).parent
FLUSH, RESET, RESTART, SCENE, SCAN, FILTER, ADMITS, TIME, STACK = range(9)
CODE, VALUE, BREACH, CONTROL = range(4)
EMULATORS = {
    None: "",
    "aarch64": "qemu-aarch64 -cpu cortex-a53",
    "cortex-m7": "qemu-system-arm -machine mps2-an500 -nodefaults -nic none -display none -semihosting -kernel",
}
LINKING = {None: [], "aarch64": ["-static"], "cortex-m7": [HERE / "c_boot.c", "-Wl,--section-start=.vectors=0"]}
STRICT = "-Wall", "-Wextra", "-Werror", "-pedantic"


def compiler(target):
    return shlex.split(targets.resolve(target).compiler)


def has_tools(target):
    return all(map(shutil.which, (compiler(target)[0], *EMULATORS[target].split()[:1])))


def link(folder, target, *sources):
    """Build a program, and return the command that runs it."""
    options = *STRICT, "-O1", *LINKING[target], "-I", folder
    subprocess.run([*compiler(target), *options, *sources, "-lm", "-o", folder / "program"], check=True)
    return [*EMULATORS[target].split(), folder / "program"]


def build(safety, folder, target=None, cpu=None):
    c.write(safety, folder, target=target, cpu=cpu)
    return link(folder, target, HERE / "c_driver.c", folder / "safegym_filter.o")


class Program:
    """A running driver. It is called as a `ControlLoop` of several plants is."""

    def __init__(self, safety, command):
        self.safety, self._writer = safety, ThreadPoolExecutor(1)
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.reset()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._writer.shutdown()
        self._process.communicate()
        assert self._process.returncode == 0

    def ask(self, *requests):
        """A row of numbers for each request, which is a kind, a plant and any arrays."""
        parts, width = [], CONTROL + len(self.safety.system.controls)
        for kind, plant, *arrays in (*requests, (FLUSH, 0)):
            parts += [np.array([kind, plant, sum(map(np.size, arrays))]), *map(np.ravel, arrays)]
        stream = self._process.stdin
        self._writer.submit(lambda: (stream.write(np.concatenate(parts, dtype=float).tobytes()), stream.flush()))
        return np.frombuffer(self._process.stdout.read(8 * width * len(requests))).reshape(len(requests), width)

    def reset(self, plants=1):
        self.ask(*((RESET, plant) for plant in range(plants if self.safety.system.uncertainty else 1)))
        return self

    def each(self, kind, rows, plants=None, scene=None):
        """One request for each row. An exact plant has nothing to remember, so one memory serves all."""
        requests = []
        for index, row in enumerate(rows):
            plant = 0 if plants is None or not self.safety.system.uncertainty else plants[index]
            requests += [(RESET, 0)] * bool(plants is None and self.safety.system.uncertainty)
            requests += [] if scene is None else [(SCENE, plant, scene.table[index % len(scene.table)])]
            requests.append((kind, plant, row))
        return self.ask(*requests)[[request[0] == kind for request in requests]]

    def __call__(self, x, u, rows=None, *, scene=None):
        replies = self.each(FILTER, np.hstack([x, u]), rows, scene)
        return FilterResult(replies[:, CONTROL:], replies[:, CODE].astype(int), replies[:, VALUE])


def cases(safety, count, rng):
    """States from the whole domain, controls, and for a body a cluttered scene around each state."""
    x, u = safety.system.region.sample(count, rng), random_controls(safety.system, count, rng)
    return x, u, Clutter(safety.cbf, count, rng).scene(x, np.arange(count)) if safety.system.body else None


def agreement(program, x, u, scene, tolerance=1e-4):
    """The share of calls with Python's status, and its control to within a share of the range."""
    ours, theirs = program(x, u, scene=scene), ControlLoop(program.safety, len(x))(x, u, scene=scene)
    controls = program.safety.system.control_set
    is_close = abs(ours.control - theirs.control) <= tolerance * (controls.high - controls.low)
    return np.mean((ours.status == theirs.status) & is_close.all(1))


def stress(program, episodes, rng, **options):
    """The closed-loop test under hostile agents, with every control from the C program."""
    with mock.patch.object(closed_loop, "ControlLoop", lambda _, plants: program.reset(plants)):
        return closed_loop.stress(program.safety, episodes, rng, **options)
