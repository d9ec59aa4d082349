"""Exported filters, built into C programs, against Python's."""

import ctypes
import math
import platform
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import c_programs
import numpy as np
import pytest
from c_programs import ADMITS, BREACH, CODE, CONTROL, FILTER, RESET, RESTART, SCAN, SCENE, STRICT, VALUE, Program
from graph_cases import ERRORS, Arm, untrained
from robots import DiffDrive, Sled

from safegym import Barrier, ControlLoop, FilterStatus, SafetyFilter, Scene
from safegym.codegen import runtime, targets
from safegym.commands.main import main
from safegym.export import c, folders
from safegym.export.entries import BAD_CONTROL, BAD_MEMORY, BAD_SCENE, BAD_STATE
from safegym.systems.constraints import Circle
from safegym.training.grid import GridSolution

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs cc on Linux")
LIBM = {"atan", "atan2", "cos", "exp", "pow", "rint", "rintf", "sin", "sincos"}
UNITS = "*/ #error /*", 'a\\\n??/\n"µ\0$summary safegym_ \\'


def output(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def needs(target):
    return pytest.mark.skipif(not c_programs.has_tools(target), reason=f"needs a compiler and qemu for {target}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The default export, by the command."""
    out = tmp_path_factory.mktemp("car")
    assert main(["export", "DubinsCar", "--to", "c", "--out", str(out)]) == 0
    return out


@pytest.fixture(scope="module")
def car(folder):
    command = c_programs.link(folder, None, c_programs.HERE / "c_driver.c", folder / "safegym_filter.o")
    with Program(SafetyFilter("DubinsCar"), command) as program:
        yield program


@pytest.fixture(scope="module")
def rover(tmp_path_factory):
    safety = SafetyFilter("Rover")
    with Program(safety, c_programs.build(safety, tmp_path_factory.mktemp("rover"), cpu="native")) as program:
        yield program


def assert_stands_alone(path, own_symbols):
    listed = [line.split()[-2:] for line in output("nm", path).splitlines()]
    assert {name for kind, name in listed if kind == "U"} <= LIBM
    assert {name for kind, name in listed if kind.isupper() and kind != "U"} == own_symbols
    # Constants that hold addresses are written once, by the loader.
    assert set(re.findall(r"\] (\S+) .* WA", output("readelf", "-SW", path))) <= {".data.rel.ro"}


def declared(folder):
    return set(re.findall(r"(?m)^\w.*?(\w+)\(.*\);$", (folder / "safegym_filter.h").read_text()))


def test_the_object_needs_only_libm_and_shows_only_what_the_header_declares(folder):
    assert {"safegym_memory_size", "safegym_reset", "safegym_filter"} < declared(folder)
    assert_stands_alone(folder / "safegym_filter.o", declared(folder))


def test_the_example_builds_with_its_own_line(folder):
    (command,) = re.findall(r"(?m)^ \* +(cc .*)$", (folder / "safegym_example.c").read_text())
    output(*command.split(), *STRICT, "-std=c99", cwd=folder)
    assert re.match(r"(PASSED|CORRECTED|BACKUP), value \S+\n\w+: wanted \S+ send", output(folder / "safegym_example"))


def test_the_header_states_the_bound_and_a_time(folder):
    text = " ".join((folder / "safegym_filter.h").read_text().replace("\n *", "").split())
    assert re.search(r"at most (\d+) control periods.* took [\d.]+ ms.*SAFEGYM_MOST_PERIODS \1 ", text)


@pytest.mark.parametrize("name", ["car", "rover"])
def test_c_decides_as_python_does_and_keeps_the_plant_safe(name, request, rng):
    program = request.getfixturevalue(name)
    safety, (x, u, scene) = program.safety, c_programs.cases(program.safety, 1000, rng)
    assert c_programs.agreement(program, x, u, scene) >= 0.999
    result, answers = program(x, u, scene=scene), program.each(ADMITS, x, scene=scene)
    assert {FilterStatus.PASSED, FilterStatus.CORRECTED, FilterStatus.UNSAFE} <= set(result.status)
    assert result.value == pytest.approx(safety(x, u, scene=scene).value, abs=1e-4)
    assert answers[:, CODE].tolist() == safety.admits(x, scene=scene).tolist()
    assert answers[:, VALUE] == pytest.approx(safety.values(x, scene=scene), abs=1e-4)
    assert c_programs.stress(program, 3, rng, steps=100).holds


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64")
@pytest.mark.parametrize("cpu", ["qemu64", "SandyBridge", "Haswell", "Haswell,-xsave"])
def test_the_default_object_runs_on_older_processors(cpu, car, folder, rng):
    with Program(car.safety, ["qemu-x86_64", "-cpu", cpu, folder / "program"]) as program:
        assert c_programs.agreement(program, *c_programs.cases(car.safety, 100, rng)) == 1


@pytest.mark.parametrize("target", [pytest.param(name, marks=needs(name)) for name in ("aarch64", "cortex-m7")])
def test_other_processors_decide_as_python_does(target, tmp_path, rng):
    safety = SafetyFilter("DubinsCar")
    with Program(safety, c_programs.build(safety, tmp_path, target)) as program:
        assert c_programs.agreement(program, *c_programs.cases(safety, 200, rng)) == 1
    assert_stands_alone(tmp_path / "safegym_filter.o", declared(tmp_path))


@needs("cortex-m7")
def test_the_objects_own_arithmetic_and_copying_on_a_microcontroller(tmp_path):
    from llvmlite import binding

    target = targets.resolve("cortex-m7")
    module = binding.parse_assembly(runtime.source(target))
    module.triple = target.triple
    (tmp_path / "runtime.o").write_bytes(target.machine.emit_object(module))
    pairs = [(7, 2), (-7, 2), (7, -2), (0, 5), (2**62 + 12345, 3), (-(2**53) - 1, -(2**33) - 1), (5, 2**40)]
    (tmp_path / "main.c").write_text(
        """#include <stdio.h>
        #include <string.h>
        volatile long long given[] = {NUMBERS};
        int main(void) {
            for (unsigned i = 0; i < sizeof given / 8; i += 2) {
                volatile double near = given[i], positive = (unsigned long long)given[i];
                long long all[] = {given[i] / given[i + 1], given[i] % given[i + 1], near, positive / 4096};
                for (int j = 0; j < 4; j++) printf("%lx,%08lx ", (long)(all[j] >> 32), (long)all[j]);
            }
            char text[] = "abcdefghijklmnopqrstuvwxyz";
            memmove(text + 2, text + 1, 7), memmove(text + 10, text + 11, 6), memset(text + 19, '-', 6);
            return puts(text) < 0;
        }""".replace("NUMBERS", ", ".join(f"{a}LL, {b}LL" for a, b in pairs))
    )
    command = c_programs.link(tmp_path, "cortex-m7", "-fno-builtin", tmp_path / "main.c", tmp_path / "runtime.o")
    *numbers, text = output(*command, timeout=20).split()
    expected = []
    for a, b in pairs:
        quotient = abs(a) // abs(b) * (1 if a * b >= 0 else -1)
        expected += [quotient, a - quotient * b, int(float(a)), int(float(a % 2**64) / 4096)]
    assert [int(number.replace(",", ""), 16) for number in numbers] == [number % 2**64 for number in expected]
    assert text == "abbcdefghjlmnopqqrs------z"


@pytest.fixture(scope="module")
def library(folder):
    output("cc", "-shared", "-z", "text", "-z", "defs", "safegym_filter.o", "-lm", "-o", "filter.so", cwd=folder)
    loaded = ctypes.CDLL(str(folder / "filter.so"))
    loaded.safegym_reset.argtypes, loaded.safegym_filter.argtypes = [ctypes.c_void_p], [ctypes.c_void_p] * 4
    return loaded


def call(library, *arrays):
    return library.safegym_filter(*(None if array is None else array.ctypes.data for array in arrays))


def test_bad_input_gets_its_own_status_and_leaves_the_control(library):
    memory, x, u, control = np.zeros(library.safegym_memory_size(), np.uint8), np.ones(3), np.zeros(1), np.full(1, 7.0)
    assert call(library, memory, x, u, control) == call(library, None, x, u, control) == BAD_MEMORY
    library.safegym_reset(None), library.safegym_reset(memory.ctypes.data)
    assert call(library, memory.copy(), x, u, control) == BAD_MEMORY
    assert [call(library, memory, bad, u, control) for bad in (None, x * np.nan, x * np.inf)] == [BAD_STATE] * 3
    assert [call(library, memory, x, bad, control) for bad in (None, u + np.nan, u - np.inf)] == [BAD_CONTROL] * 3
    assert call(library, memory, x, u, None) == BAD_CONTROL
    assert control == 7
    assert call(library, memory, x, control, control) == FilterStatus.CORRECTED
    assert control == pytest.approx(SafetyFilter("DubinsCar")(x, [7.0]).control)


def test_threads_with_memory_of_any_alignment_get_the_same(library, car, rng):
    x, u, _ = c_programs.cases(car.safety, 200, rng)

    def controls(offset):
        memory, results = np.full(library.safegym_memory_size() + offset, 255, np.uint8)[offset:], np.empty_like(u)
        library.safegym_reset(memory.ctypes.data)
        assert min(call(library, memory, *rows) for rows in zip(x, u, results, strict=True)) >= 0
        return results

    with ThreadPoolExecutor(4) as pool:
        assert (np.array(list(pool.map(controls, range(64)))) == car(x, u).control).all()


def test_moving_obstacles_a_reach_and_scans(rover, rng):
    safety, (x, u, _) = rover.safety, c_programs.cases(rover.safety, 60, rng)
    crowd = Scene(x[:, None, :2] + rng.normal(0, 3, (60, 9, 2)), 0.3, rng.normal(0, 0.5, (60, 9, 2)), reach=1.5)
    assert c_programs.agreement(rover, x, u, crowd) == 1
    for state, wanted in zip(x, u, strict=True):
        ranges = rng.uniform(0.8, 3, 18).repeat(10).astype(np.float32)
        ranges[rng.integers(180, size=3)], ranges[rng.integers(180) :][:12] = (np.nan, np.inf, 0), np.nan
        fields = {"angle_min": -2.0, "angle_increment": rng.choice([0.02, math.tau / 180]), "range_min": 0.1}
        scene = Scene.from_scan(ranges, state[:3], **fields, range_max=2.5)
        scan, reply = rover.ask((SCAN, 0, state[:3], [*fields.values(), 2.5], ranges), (FILTER, 0, state, wanted))
        control, status, value = safety(state, wanted, scene=scene)
        assert (scan[CODE], reply[CODE]) == (len(scene), status)
        assert (reply[VALUE], *reply[CONTROL:]) == pytest.approx((value, *control), abs=1e-4)


@pytest.mark.parametrize(
    "bad",
    [
        *(
            (SCENE, 0, np.where(np.arange(8) == column, number, 0))
            for column, number in [(0, np.nan), (1, 1e60), (2, 1), (3, -1), (3, np.inf), (4, np.inf), (7, 5), (7, 0.5)]
        ),
        (SCAN, 0, [0, 0, 0, 0, 1.0, 0, 5], np.ones(90)),
        (SCAN, 0, [0, 0, 0, 0, 0.01, 5, 5], np.ones(90)),
        (SCAN, 0, [0, np.nan, 0, 0, 0.01, 0, 5], np.ones(90)),
        (SCAN, 0, [0, 0, 0, 0, 0.01, 0, 5]),
        (RESET, 0),
    ],
)
def test_a_bad_or_missing_scene_is_refused_until_a_good_one_is_given(bad, rover):
    good, step = (SCENE, 0), (FILTER, 0, np.zeros(6))
    codes = rover.ask(good, bad, step, (ADMITS, 0, np.zeros(4)), good, step)[:, CODE].tolist()
    assert codes == [0, BAD_SCENE * (bad[0] != RESET), BAD_SCENE, BAD_SCENE, 0, FilterStatus.PASSED]


def test_a_loop_remembers_its_delay_and_lag_and_names_a_breach(tmp_path, rng):
    safety = SafetyFilter(untrained(Arm(uncertainty=ERRORS | {"delay": 2, "noise": {"speed": 0.01}})))
    loop, x, under_way, actuators = ControlLoop(safety), np.array([0.1, 0.2]), [[9, 0.5], [0, -0.5]], [-0.5, 0]
    with Program(safety, c_programs.build(safety, tmp_path, cpu="native")) as program:
        loop.reset(under_way, actuators)
        good, bad, answer = program.ask(
            (RESTART, 0, [4, 2], under_way, actuators), (RESTART, 0, [0, 2], [np.nan, 0]), (ADMITS, 0, x)
        )
        assert (good[CODE], bad[CODE], answer[CODE]) == (0, BAD_CONTROL, safety.admits(x, under_way, actuators))
        assert answer[VALUE] == pytest.approx(safety.values(x, under_way, actuators), abs=1e-5)
        breaches = set()
        for step in range(60):
            x, u = safety.predict(x, [0, 0]) + rng.normal(0, 0.3, 2) * (step % 10 == 9), rng.uniform(-1, 1, 2)
            # Questions and bad input must leave the memory alone.
            *_, reply = program.ask((ADMITS, 0, x + 1), (FILTER, 0, x * np.nan, u), (FILTER, 0, x, u))
            control, status, value = loop(x, u)
            assert (reply[CODE], [*safety.system.region.names, ""][int(reply[BREACH])]) == (status, loop.breach)
            assert (reply[VALUE], *reply[CONTROL:]) == pytest.approx((value, *control), abs=1e-4)
            breaches.add(loop.breach)
    assert breaches == {"", "ϕ", "speed"}


def test_several_cbfs_on_a_polytope(tmp_path, rng):
    class Other(DiffDrive):
        def constraint(self, x):
            return Circle((1, 1), 0.5)(x)

    safety = SafetyFilter([untrained(DiffDrive()), untrained(Other())], 0.02)
    with Program(safety, c_programs.build(safety, tmp_path, cpu="native")) as program:
        assert c_programs.agreement(program, *c_programs.cases(safety, 300, rng)) == 1
        assert program.ask((RESTART, 0, [2, 0], [0, 0]))[0, CODE] == BAD_CONTROL


def test_choices_under_a_hand_written_barrier_and_a_grid(tmp_path, rng):
    class Switched(Sled):
        choices = ((-0.5,), (0.1,), (0.5,))

    written = Barrier(Switched(), lambda x: 0.8 - x.p - x.v)
    safety = SafetyFilter([untrained(Switched()), written, GridSolution(Switched(), 2.0, 21)], verify=False)
    with Program(safety, c_programs.build(safety, tmp_path, cpu="native")) as program:
        x, u, _ = c_programs.cases(safety, 300, rng)
        assert c_programs.agreement(program, x, u, None) == 1
        assert set(program(x, u).control[:, 0]) == {-0.5, 0.1, 0.5}


@pytest.mark.skipif(not shutil.which("c++"), reason="needs c++")
def test_two_filters_share_a_cpp_program_and_any_unit_stays_text(folder, tmp_path):
    class Odd(Sled):
        states = tuple(replace(state, unit=unit) for state, unit in zip(Sled.states, UNITS, strict=True))

    Odd.__name__ = "*/ Odd ??/"
    c.write(SafetyFilter(untrained(Odd()), verify=False), tmp_path, cpu="native", prefix="odd")
    (tmp_path / "both.cpp").write_text(
        """#include <cstdio>
        #include "safegym_filter.h"
        #include "odd_filter.h"
        char car[SAFEGYM_MEMORY_SIZE], odd[SAFEGYM_MEMORY_SIZE + ODD_MEMORY_SIZE], units[][40] = ODD_STATE_UNITS;
        int main() {
            double x[] = {1, 1, 1}, u[] = {0};
            safegym_reset(car), odd_reset(odd), std::fwrite(units, 1, sizeof units, stdout);
            bool work = safegym_filter(car, x, u, u) >= 0 && odd_filter(odd, x, u, u) >= 0;
            return !(work && safegym_filter(odd, x, u, u) == SAFEGYM_BAD_MEMORY);
        }"""
    )
    objects = "odd_filter.o", folder / "safegym_filter.o"
    output("c++", *STRICT, "-trigraphs", "-I", folder, "both.cpp", *objects, "-o", "both", cwd=tmp_path)
    assert output(tmp_path / "both").encode() == b"".join(unit.encode().ljust(40, b"\0") for unit in UNITS)
    output("cc", *STRICT, "odd_example.c", "odd_filter.o", "-lm", cwd=tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--to c --target riscv64", "unknown target 'riscv64'; choose from x86-64, aarch64, cortex-m7"),
        ("--to c --target x86_64-plan9", "unknown target"),
        ("--to c --target x86-64 --cpu cortex-a72", "unknown cpu 'cortex-a72' for x86-64"),
        ("--to c --target aarch64 --cpu fast", "unknown cpu 'fast'"),
        ("--to c --target cortex-m7 --cpu native", "this machine's"),
        ("--to c --prefix ../up", "the prefix must"),
        ("--to c --prefix=", "the prefix must"),
        ("--to c --dt 0", "dt"),
        ("--to c --gap 1", "has no body"),
        ("--to onnx --target aarch64 --margin 0", "--target and --margin would have no effect"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(arguments, message, tmp_path, capsys):
    assert main(["export", "DubinsCar", "--out", str(tmp_path / "out"), *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_older_files_outlast_a_failed_export(tmp_path):
    (tmp_path / "a.h").write_text("mine"), (tmp_path / "a.o").mkdir()
    with pytest.raises(ValueError, match=r"a\.o is a folder"):
        folders.write_all({tmp_path / "a.h": b"new", tmp_path / "a.o": b"new"})
    with pytest.raises(OSError):
        folders.write_all({tmp_path / "a.h": b"new", tmp_path / "a.h" / "within": b"new"})
    with pytest.raises(ValueError, match=r"a\.h is a file"):
        c.write("DubinsCar", tmp_path / "a.h" / "within")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.h", "a.o"]
    assert (tmp_path / "a.h").read_text() == "mine"
