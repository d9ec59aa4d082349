import os

# Two test processes share the cores, and nothing may need a display.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")

import numpy as np
import pytest
from hypothesis import settings
from robots import QUICK, DiffDrive, Sled

import safegym

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def sled_cbf():
    return safegym.VertexCBFTrainer(Sled(), progress=False, **QUICK).fit()


@pytest.fixture(scope="session")
def diff_drive_cbf():
    return safegym.VertexCBFTrainer(DiffDrive(), progress=False, **QUICK).fit()
