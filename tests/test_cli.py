import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from moviepy import VideoFileClip
from PIL import Image
from robots import Sled

import safegym
from safegym.cbf.storage import SHIPPED
from safegym.commands.main import main
from safegym.evaluation.closed_loop import ClosedLoop
from safegym.training import config, margins, trainer

SMALL = ["train.steps=60", "search.labels=500", "refine.rounds=2", "refine.steps=30", "refine.rollouts=200"]
SMALL += ["network.beta=10", "validation.samples=200", "validation.episodes=3", "validation.step=0.05"]
ROBOTS = Path(__file__).with_name("robots.py")


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def names(folder):
    return {path.name for path in Path(folder).iterdir()} - {".lock"}


def test_list_names_every_system(capsys):
    assert main(["list"]) == 0
    assert "Quadrotor           13 states, 4 controls" in capsys.readouterr().out


def test_help_imports_no_heavy_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "safegym", "--help"], capture_output=True, text=True
    )
    assert "rollout" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"argparse", "torch", "numba", "sympy", "pydantic"} == {"argparse"}


def test_fit_writes_a_run_and_never_overwrites_one(capsys):
    command = ["fit", "--env", "doubleintegrator1d", "train.steps=250", "--maximal", *SMALL[1:]]
    assert main(command) == 0
    run = Path("runs/DoubleIntegrator1D-maximal")
    assert names(run) == {"cbf.safetensors", "config.yaml", "history.json", "metrics.json", "slice.png"}
    assert 0.2 < json.loads((run / "metrics.json").read_text())["effective_volume"] < 0.43
    assert main([*command, "--out", str(run)]) == 2
    assert "is not empty" in capsys.readouterr().err

    assert main(["fit", "--config", str(run / "config.yaml")]) == 0
    first, second = (safegym.load_cbf(folder).layers[0].weight for folder in (run, f"{run}-2"))
    assert (first == second).all()
    assert main(["plot", str(run), "--losses"]) == 0
    assert Image.open("losses.png").width > 400


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")], ids=repr)
def test_an_interrupted_fit_leaves_whole_files_and_resumes(fault, monkeypatch):
    write, checkpoints = Path.write_bytes, []

    def fail_in_the_second_round(path, content):
        checkpoints.extend([path] * (path.suffix == ".pt"))
        # The first checkpoint only notes the plant.
        if len(checkpoints) == 3:
            write(path, content[:100])
            raise fault
        return write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fail_in_the_second_round)
        assert main(["fit", "--env", "DubinsCar", "--maximal", "--out", "run", *SMALL]) in (1, 130)
    assert names("run") == {"checkpoint.pt", "config.yaml"}
    assert main(["fit", "--out", "run", "--resume", "--seed", "5"]) == 2
    assert main(["fit", "--env", "CartPole", "--out", "run", "--resume"]) == 2
    monkeypatch.setattr(
        trainer.VertexCBFTrainer, "_run_stage", _refusing_stage_zero(trainer.VertexCBFTrainer._run_stage)
    )
    assert main(["fit", "--out", "run", "--resume"]) == 0
    assert "cbf.safetensors" in names("run")


def _refusing_stage_zero(run_stage):
    def checked(self, stage, stages):
        assert stage > 0
        run_stage(self, stage, stages)

    return checked


def test_a_filter_that_does_not_hold_fails_the_fit_and_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(margins, "stress", lambda *_, **__: ClosedLoop(5, {"adversary": 2}, 0.4, 0.8, 0.1, 0.1))
    assert main(["fit", "--env", "DoubleIntegrator1D", "--out", "run", *SMALL]) == 1
    assert "DOES NOT HOLD: 2 violations" in capsys.readouterr().out
    with pytest.raises(ValueError, match="did not hold"):
        safegym.CBFSafetyWrapper(safegym.SystemEnv("DoubleIntegrator1D"), "run")


def test_a_users_file_is_fitted_evaluated_and_run(capsys):
    shutil.copy(ROBOTS, "my_robots.py")
    env = ["--env", "my_robots.py:Sled"]
    assert main(["fit", *env, "--out", "run", "--maximal", "params.mass=1.5", *SMALL]) == 0
    assert main(["fit", "--config", "run/config.yaml"]) == 2
    assert "never runs code" in capsys.readouterr().err
    assert main(["plot", "run", *env]) == 2
    assert "mass is 1.0, not 1.5" in capsys.readouterr().err
    assert main(["rollout", *env, "--cbf", "run", "--seconds", "1", "--video", "own.mp4", "params.mass=1.5"]) == 0
    assert "violations 0 of 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit", "--env"),
        ("fit --env Quadrotr", "did you mean 'Quadrotor'"),
        ("fit --env Pendulum-v1", "no dynamics to learn from"),
        ("fit --env missing.py:Robot", "no such file"),
        (f"fit --env {ROBOTS}:Sledge", "did you mean 'Sled'"),
        ("fit --env DubinsCar refine.round=3", "did you mean 'rounds'"),
        ("fit --env DubinsCar params.sped=2", "did you mean 'speed'"),
        ("fit --env DubinsCar params.domain.px=[1,1]", "domain.px: the range"),
        ("fit --env DubinsCar plot.axes=[px,pz]", "unknown state 'pz'"),
        ("fit --env DubinsCar search.method=none train.pde_weight=0", "nothing trains"),
        ("fit --env DubinsCar --device gpu", "device must be"),
        ("fit --env DubinsCar --config missing.yaml", "missing.yaml"),
        ("fit --env DubinsCar speed=2", "did you mean 'params.speed'"),
        ("fit --env DubinsCar sed=2", "did you mean 'seed'"),
        ("fit --env DubinsCar rounds=2", "did you mean 'refine.rounds'"),
        ("fit --env DubinsCar --seed 1 seed=2", "seed is given twice"),
        ("fit --env DubinsCar env=CartPole", "env is given twice"),
        ("fit --env DubinsCar horizon=1e6", "the limit is 20,000"),
        ("evaluate", "name a CBF"),
        ("evaluate DubinsCar --set params.speed=2", "speed is 2.0, not 1.0"),
        ("evaluate DubinsCar --set params.sped=2 --set params.speed=1", "did you mean 'speed'"),
        ("evaluate --env DubinsCar --set dt=0.5", "unknown key 'dt'"),
        ("evaluate DubinsCar --episodes 1e8", "less than or equal to 100000"),
        (f"evaluate {SHIPPED}/DubinsCar.safetensors --maximal", "not a maximal one"),
        ("plot DubinsCar --set params.speed=2", "speed is 2.0, not 1.0"),
        ("plot DubinsCar --at px=1", "an axis of the slice"),
        ("plot DubinsCar --gallery", "DubinsCar would have no effect with --gallery"),
        ("plot run --losses --axes px py", "--axes would have no effect with --losses"),
        ("plot DubinsCar --out slice", "such as .png"),
        ("rollout --env DubinsCar speed=2", "as in params.speed"),
        ("rollout --env DubinsCar --no-filter --compare", "--compare would have no effect"),
        ("rollout --env DubinsCar --no-filter --cbf run", "--cbf would have no effect"),
        ("sweep --envs DubinsCar --set seed=3", "seed is given twice"),
        ("sweep --workers 2 --scheduler tcp://127.0.0.1:1", "--workers would have no effect"),
        ("plot DubinsCar --at thta=1", "did you mean 'theta'"),
        ("rollout --env DubinsCar --video out.avi", ".mp4 or .gif"),
        ("sweep --envs DubinsCar --labels mpi", "did you mean 'mppi'"),
    ],
)
def test_bad_input_exits_with_two_and_one_line_and_writes_nothing(arguments, message, capsys):
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not names(".")


def test_evaluate_reports_the_metrics_the_bound_the_truth_and_the_closed_loop(capsys):
    assert main(["evaluate", "DoubleIntegrator1D", "--maximal", "--samples", "500", "--episodes", "3", "--json"]) == 0
    metrics = json.loads(capsys.readouterr().out)
    assert metrics["iou"] > 0.993
    assert metrics["false_safe_rate"] < metrics["false_safe_bound"] < 0.02
    assert metrics["closed_loop"]["episodes"] == 15


def test_plot_draws_the_slice_asked_for():
    assert main(["plot", "RelativeUnicycle", "--axes", "px", "vr", "--at", "vp=1", "--out", "slice.png"]) == 0
    assert len(Image.open("slice.png").getcolors(10**6)) > 100


@pytest.mark.parametrize("suffix", ["mp4", "gif"])
def test_rollout_compares_and_records_without_a_display(suffix, capsys, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    arguments = ["--env", "InvertedPendulum", "--agent", "adversary", "--compare", "--seconds", "1"]
    assert main(["rollout", *arguments, "--video", f"out.{suffix}"]) == 0
    unfiltered, filtered, _ = capsys.readouterr().out.splitlines()
    assert "violations 1 of 1" in unfiltered
    assert "violations 0 of 1" in filtered
    with VideoFileClip(f"out.{suffix}") as clip:
        assert clip.w > 2 * clip.h
        assert clip.duration == pytest.approx(2, abs=0.2)
        assert (clip.get_frame(0) != clip.get_frame(0.9)).any()


SWEEP = ["sweep", "--envs", "DoubleIntegrator1D", "--labels", "vrcd", "--maximal", "--set", *SMALL]


def test_a_sweep_resumes_and_tabulates(capsys):
    assert main([*SWEEP, "--seeds", "0"]) == 0
    first = Path("runs/sweep/DoubleIntegrator1D/vrcd/seed-0")
    written = (first / "cbf.safetensors").stat().st_mtime_ns
    assert config.read_file(first / "config.yaml")["refine"]["rounds"] == 0
    assert main([*SWEEP, "--seeds", "0", "1"]) == 0
    assert (first / "cbf.safetensors").stat().st_mtime_ns == written
    a, b = (json.loads(path.read_text())["effective_volume"] for path in first.parent.glob("*/metrics.json"))
    assert f"| {(a + b) / 2:.3f} ± {abs(a - b) / 2**0.5:.3f} |" in Path("runs/sweep/table.md").read_text(
        encoding="utf-8"
    )
    assert main([*SWEEP, "train.batch=64"]) == 2
    errors = capsys.readouterr().err
    assert "other settings" in errors
    assert "refine.rounds=2 does not apply to --labels vrcd" in errors


def test_a_users_file_is_swept_on_a_dask_cluster_that_works_in_another_folder(capsys, monkeypatch):
    from distributed import LocalCluster

    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    command = [*SWEEP[:2], "swept.py:Sled", *SWEEP[3:]]
    with LocalCluster(n_workers=1, threads_per_worker=1, **loopback) as cluster:
        Path("project").mkdir()
        monkeypatch.chdir("project")
        command += ["--scheduler", cluster.scheduler_address]
        shutil.copy(ROBOTS, "swept.py")
        assert main([*command, "--seeds", "0", "1"]) == 0
        assert "| Sled | vrcd | 2 |" in capsys.readouterr().out

        Path("swept.py").write_text(ROBOTS.read_text().replace("1 - abs(x.p)", "0.5 - abs(x.p)"))
        assert main(command) == 2
        assert "its constraint differs" in capsys.readouterr().err
        # The worker has already run the file as it was.
        assert main([*command, "--out", "narrow"]) == 0
    safegym.load_cbf("runs/sweep/Sled/vrcd/seed-0", system=Sled())
    with pytest.raises(ValueError, match="constraint"):
        safegym.load_cbf("narrow/Sled/vrcd/seed-0", system=Sled())
