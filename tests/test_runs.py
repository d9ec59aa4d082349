"""Run folders: fits that start together, resuming after an edit, and folders that version 0.1 wrote."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from robots import Sled

import safegym
from safegym.commands.main import main
from safegym.training import config, fit, runs, sweep, trainer

TESTS = Path(__file__).parent
RELEASED = TESTS / "released_runs"
SMALL = ["maximal=true", "horizon=4", "train.steps=60", "search.labels=300", "train.pde_states=300"]
SMALL += ["refine.rounds=0", "validation.samples=100", "validation.step=0.1"]
ENV = ["--env", "robots.py:Sled"]
EDITS = {
    "drift f": ("return x.v, u.force", "return 2 * x.v, u.force"),
    "input matrix g": ("u.force / self.mass", "u.force * self.mass"),
    "constraint": ("1 - abs(x.p)", "0.9 - abs(x.p)"),
    "force's high": ('"force", -0.5, 0.5', '"force", -0.5, 0.2'),
}


@pytest.fixture(autouse=True)
def _beside_a_users_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(TESTS / "robots.py", "robots.py")


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def assert_edits_are_refused(command, folder, capsys, edits=EDITS):
    before, source = contents(folder), Path("robots.py").read_text()
    for difference in edits:
        Path("robots.py").write_text(source.replace(*EDITS[difference]))
        assert main(command) == 2
        assert difference in capsys.readouterr().err
    assert contents(folder) == before
    Path("robots.py").write_text(f"# A comment changes nothing.\n{source}")


def test_two_fits_started_together_get_two_folders():
    plans = [fit.prepare("DoubleIntegrator1D", SMALL, seed=seed, progress=False) for seed in (1, 2)]
    with plans[0].claimed() as first, plans[1].claimed() as second:
        fit.run(plans[1].trainer, second)
        fit.run(plans[0].trainer, first)
    for seed, folder in ((1, first), (2, second)):
        assert config.read_file(folder / "config.yaml")["seed"] == safegym.load_cbf(folder).recipe["seed"] == seed


@pytest.mark.parametrize("resume", [False, True])
def test_of_two_fits_started_together_in_one_folder_the_second_is_refused(resume):
    first, second = (fit.prepare("DubinsCar", SMALL, out=Path("run"), seed=seed, resume=resume) for seed in (1, 2))
    with first.claimed() as folder:
        with pytest.raises(ValueError, match="another fit is running"), second.claimed():
            pass
        runs.record(folder, {"seed": 1})
    with pytest.raises(ValueError, match="not empty"), second.claimed():
        pass


@pytest.mark.filterwarnings("ignore:.*does not record the limits")
def test_a_running_fit_cannot_be_resumed_as_well(capsys):
    shutil.copytree(RELEASED / "interrupted", "run")
    with fit.prepare(ENV[1], out=Path("run"), resume=True).claimed():
        assert main(["fit", *ENV, "--out", "run", "--resume"]) == 2
    assert "another fit is running" in capsys.readouterr().err


@pytest.mark.parametrize("stages", [0, 1])
def test_an_interrupted_fit_is_not_resumed_after_an_edit(stages, capsys, monkeypatch):
    run_stage, command = trainer.VertexCBFTrainer._run_stage, ["fit", *ENV, "--out", "run", "--resume"]

    def interrupted(self, stage, total):
        if stage == stages:
            raise KeyboardInterrupt
        run_stage(self, stage, total)

    monkeypatch.setattr(trainer.VertexCBFTrainer, "_run_stage", interrupted)
    assert main([*command, *SMALL[:-3], "params.mass=1.5"]) == 130
    assert_edits_are_refused(command, "run", capsys)
    assert main(command) == 130


def test_a_sweeps_empty_result_is_not_kept_after_an_edit(capsys, monkeypatch):
    def find_nothing(*_):
        raise trainer.EmptySetError

    monkeypatch.setattr(trainer.VertexCBFTrainer, "fit", find_nothing)
    settings = [*SMALL, "params.mass=1.5"]
    (job,) = sweep.plan([ENV[1]], ["default"], [0], Path("runs/sweep"), settings)
    assert sweep.run_job(job, None)["empty"]
    command = ["sweep", "--envs", ENV[1], "--set", *settings]
    assert_edits_are_refused(command, job.folder, capsys)
    assert main(command) == 0
    assert "1, 1 empty" in capsys.readouterr().out


def test_a_released_finished_run_resumes_as_finished_unless_edited(capsys):
    shutil.copytree(RELEASED / "finished", "run")
    command = ["fit", "--env", f"{Path.cwd()}/robots.py:Sled", "--out", "run", "--resume"]
    assert_edits_are_refused(command, "run", capsys)
    assert main(command) == 0
    assert f"{json.loads(Path('run/metrics.json').read_text())['effective_volume']:.4f}" in capsys.readouterr().out
    assert contents("run") == contents(RELEASED / "finished")


def test_a_released_interrupted_run_goes_on_from_its_round_unless_edited(capsys):
    shutil.copytree(RELEASED / "interrupted", "run")
    command = ["fit", *ENV, "--out", "run", "--resume"]
    assert_edits_are_refused(command, "run", capsys, EDITS.keys() - {"force's high"})
    with pytest.warns(UserWarning, match="does not record the limits"):
        assert main(command) == 0
    resumed, unbroken = (json.loads(Path(run, "history.json").read_text()) for run in ("run", RELEASED / "finished"))
    assert resumed[:2] == unbroken[:2]
    assert [entry["step"] for entry in resumed] == [200, 230, 260]
    x = torch.tensor(Sled().region.spread(500), dtype=torch.float32)
    ours, theirs = (safegym.load_cbf(run, system=Sled(mass=1.5))(x) for run in ("run", RELEASED / "finished"))
    assert ((ours > 0) == (theirs > 0)).float().mean() > 0.95


@pytest.mark.parametrize("command", ["evaluate", "plot"])
def test_a_run_of_ones_own_system_asks_for_env(command, capsys):
    assert main([command, str(RELEASED / "finished")]) == 2
    assert "add --env your_file.py:Sled" in capsys.readouterr().err
