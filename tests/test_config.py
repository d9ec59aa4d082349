"""Recipes as people save and type them."""

import re
from pathlib import Path

import numpy as np
import pytest

from safegym import VertexCBFTrainer, make_system
from safegym.systems import registry
from safegym.training import config, defaults
from safegym.training.recipe import Recipe

CONFIGS = Path(__file__).parents[1] / "configs"
CLEAN = "env: Quadrotor\n# façade\ntrain:\n  learning_rate: 1e-3\nrefine:\n"


def read(tmp_path, content):
    path = tmp_path / "my recipe.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return config.read_file(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encodings_and_line_ends_read_alike(tmp_path, encoding, newline):
    settings = read(tmp_path, CLEAN.replace("\n", newline).encode(encoding))
    assert config.checked(settings, "") == Recipe(env="Quadrotor", train={"learning_rate": 0.001})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train:\n  learning_rat: 1\n", "train: unknown key 'learning_rat'; did you mean 'learning_rate'"),
        ("search: {method: bean}\n", "search.method: .*did you mean 'beam'"),
        ("seed: 1\nseed: 2\n", "line 2: found duplicate key seed"),
        ("dt: .nan\n", "dt: input should be a finite number"),
        ("dt: yes\n", "dt: expected a number"),
        ("dt: 0,05\n", "dt: input should be a valid number"),
        ("plot: {axes: [px]}\n", "plot.axes.1: too few values"),
        ("- 1\n", "key: value"),
        ("train:\n\tsteps: 1\n", "line 2.*not tabs"),
        ("env:\u00a0Quadrotor\nseed: 1\n", "no-break spaces"),
        ("# façade\n".encode("cp1252"), "save it as UTF-8"),
        ("env: !!python/object/apply:os.getcwd []\n", "Python tags"),
        ("a: " + "[" * 5000, "nests deeper"),
        ("a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(30)), "expan"),
        ("#" * 2**21, "larger than"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_gets_one_line_that_names_it(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"my recipe.yaml.*{message}") as error:
        read(tmp_path, content)
    assert "\n" not in str(error.value)


def test_text_stays_text(tmp_path):
    recipe = config.checked(read(tmp_path, 'params: {a: "${oc.env:HOME}", b: "1e-3", c: "no", d: "???"}\n'), "")
    assert recipe.params == {"a": "${oc.env:HOME}", "b": "1e-3", "c": "no", "d": "???"}
    assert read(tmp_path, config.to_yaml(recipe))["params"] == recipe.params


def test_overrides_are_typed_like_a_file():
    assert config.read_overrides(["train.learning_rate=1e-3", "network.hidden=[8,8]", "train.batch = full"]) == {
        "train": {"learning_rate": 0.001, "batch": "full"},
        "network": {"hidden": [8, 8]},
    }
    for bad in (["seed"], ["seed=1", "seed=2"]):
        with pytest.raises(ValueError, match="seed"):
            config.read_overrides(bad)


def test_a_recipe_that_trains_nothing_is_refused():
    with pytest.raises(ValueError, match="nothing trains"):
        config.checked({"search": {"method": "none"}, "train": {"pde_weight": 0}}, "")


def test_a_whole_number_may_be_written_as_a_float():
    typed = config.read_overrides(["search.labels=1e5", "train.batch=2.5e2", "network.hidden=[1e1]", "seed=3.0"])
    recipe = config.checked(config.merged(typed, {"refine": {"rounds": np.int64(7)}}), "")
    numbers = recipe.search.labels, recipe.train.batch, *recipe.network.hidden, recipe.seed, recipe.refine.rounds
    assert list(map(repr, numbers)) == ["100000", "250", "10", "3", "7"]
    for bad in ("1.5", "true", ".inf", "1e-1"):
        with pytest.raises(ValueError, match="labels: input should be a valid integer"):
            config.checked(config.read_overrides([f"search.labels={bad}"]), "")


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ("refine.rollouts=100000000", "500000"),
        ("search.width=1000000", "20000"),
        ("horizon=1e6", "20,000"),
        ("horizon=1e6 maximal=true", "100,000"),
        ("horizon=1e308", "1000000000000"),
        ("horizon=4 dt=1e-5", "20,000"),
        (f"network.hidden=[{','.join(['4096'] * 8)}]", "1,000,000"),
        ("search.labels=1e8", "5000000"),
        ("search.labels=5e6 search.width=2e4 search.steps=100", "1,000,000,000,000"),
        ("search.iterations=1e8", "1000"),
        ("train.pde_states=1e8", "5000000"),
        ("train.batch=1e8", "1000000"),
        ("refine.rounds=1e5 refine.steps=1e5", "10,000,000"),
        ("horizon=4 refine.rounds=1e4 refine.rollouts=5e5", "100,000,000,000"),
        ("horizon=4 validation.step=1e-9", "100,000"),
        ("validation.samples=1e8", "1000000"),
    ],
    ids=lambda value: value[:30],
)
def test_a_fit_that_could_not_end_is_refused_with_its_limit(settings, limit):
    key = settings.split()[-1].partition("=")[0].replace("maximal", "horizon")
    with pytest.raises(ValueError, match=rf"{key}.* (limit is|equal to) {limit}(,? |;|$)") as error:
        VertexCBFTrainer("DubinsCar", **config.read_overrides(settings.split()))
    assert "\n" not in str(error.value)


def test_a_parameter_in_the_wrong_place_is_shown_its_place_in_python_too():
    with pytest.raises(ValueError, match=r"params\.speed"):
        VertexCBFTrainer("DubinsCar", speed=2)


@pytest.mark.parametrize("name", registry.BENCHMARK)
def test_the_papers_recipes_are_complete(name):
    recipe = config.checked(config.read_file(CONFIGS / "paper" / f"{name}.yaml"), name)
    assert (recipe.env, recipe.refine.rounds, recipe.train.batch, recipe.search.lookahead) == (name, 0, "full", 0)
    assert recipe.validation == config.checked(config.packaged(make_system(name), True), name).validation
    assert (
        defaults.complete(recipe.filled(horizon=recipe.validation.horizon), make_system(name)).search == recipe.search
    )


def test_the_template_shows_every_key_with_its_true_default(tmp_path):
    text = (CONFIGS / "template.yaml").read_text(encoding="utf-8")
    as_it_is, opened = read(tmp_path, text), read(tmp_path, re.sub(r"(?m)^( *)# (\w+: )", r"\1\2", text))
    recipe = config.checked(as_it_is, "")
    assert config.checked(opened, "") == recipe
    for key, value in recipe.model_dump(exclude={"params"}).items():
        assert opened[key].keys() == value.keys() if isinstance(value, dict) else key in opened
    assert defaults.constraint_scale(make_system(recipe.env, recipe.params)) > 0
