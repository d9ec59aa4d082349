"""The task of each built-in env. Heading straight for each goal runs into the constraint."""

from safegym.envs.task import Task


def _near(spread: float, **centers: float) -> dict[str, tuple[float, float]]:
    return {name: (center - spread, center + spread) for name, center in centers.items()}


_ROOM_WAYPOINTS = [(2.0, 0.0, 0.0), (-1.5, 1.5, 1.5), (1.5, -1.5, -1.5), (0.0, 2.0, 0.5), (-1.5, -1.5, -1.0)]

TASKS = {
    # The motor cannot hold the pendulum beyond 0.18 rad.
    "InvertedPendulum": Task({"theta": 0.2}, 0.15, _near(0.05, theta=0, omega=0), 250),
    "DoubleIntegrator1D": Task({"p": 1.05}, 0.5, _near(0.5, p=0) | _near(0.2, v=0), 200),
    "VerticalDrone2D": Task({"z": 3.05}, 1.0, _near(0.4, z=1.2, vz=0), 250),
    "DubinsCar": Task({"px": 2.0, "py": 0.0}, 2.0, _near(0.2, px=-3.4, py=0, theta=0), 200),
    "DoubleIntegrator2D": Task({"px": 2.0, "py": 0.0}, 2.0, _near(0.3, px=-2.7, py=0, vx=0, vy=0), 200),
    "KinematicBicycle": Task({"px": 13.0, "py": 0.0}, 12.0, _near(1.5, px=-20, py=0, v=4) | _near(0.1, psi=0), 200),
    "CartPole": Task(
        {"x": 1.25, "theta": 0.0}, {"x": 0.7, "theta": 0.2}, _near(0.3, x=0) | _near(0.03, theta=0, v=0, omega=0), 400
    ),
    "DynamicUnicycle": Task({"px": 2.0, "py": 0.0}, 2.0, _near(0.3, px=-2.7, py=0, theta=0, v=0), 200),
    # Follow the pedestrian as closely as possible.
    "RelativeUnicycle": Task(
        {"px": 0.9, "py": 0.0}, 1.0, _near(0.4, px=2.8, py=0, psi=0) | _near(0.2, vr=0.4, vp=0.4), 200
    ),
    "DoubleIntegrator3D": Task({"px": 1.8, "py": 0.0, "pz": 0.0}, 2.0, _near(0.3, px=-2.2, py=0, pz=0), 200),
    "Manipulator3DOF": Task(
        {"q1": 0.8, "q2": -0.6, "q3": 0.0}, {"q1": 0.8, "q2": 0.3, "q3": 0.5}, _near(0.05, q1=-0.9, q2=-0.6, q3=0), 250
    ),
    "LandingRocket": Task({"px": 0.3, "pz": 0.0}, 3.0, _near(1, px=0, pz=8) | _near(0.05, theta=0, m=0.95), 200),
    # Stand tall and lean.
    "QuadrupedTrunk": Task(
        {"pz": 0.41, "theta": 0.35}, {"pz": 0.1, "theta": 0.3}, _near(0.02, pz=0.3, phi=0, theta=0), 250
    ),
    "AUV6DoF": Task({"px": 1.5, "py": 2.1, "pz": 0.0}, 2.0, _near(0.4, px=-2, py=-0.5, pz=0, psi=0), 300),
    "Quadrotor": Task({"px": 1.7, "py": 0.0, "pz": 0.0}, 2.0, _near(0.3, px=-1.9, py=0, pz=0), 200),
    "QuadrotorRoom": Task(
        [{"px": px, "py": py, "pz": pz} for px, py, pz in _ROOM_WAYPOINTS], 2.0, _near(0.2, px=-1.85, py=0, pz=0), 1200
    ),
}

JOURNEYS = {
    "Rover": Task(steps=400),
    # Fly level, at half height, facing along the field.
    "QuadrotorForest": Task(
        {"pz": 2.5, "qx": 0.0, "qy": 0.0, "qz": 0.0, "wx": 0.0, "wy": 0.0, "wz": 0.0},
        {"pz": 1.5, "qx": 0.4, "qy": 0.4, "qz": 0.4, "wx": 3.0, "wy": 3.0, "wz": 3.0},
        _near(0.5, pz=2.5),
        400,
    ),
}
"""The envs among obstacles. Each episode draws its own goal for the position, so these are for the other states."""
