"""How a scene is laid out for compiled code: a row of eight numbers for each obstacle."""

RADIUS, VELOCITY, KIND, COLUMNS = 3, 4, 7, 8
"""The centre comes first. In two dimensions, the third component of each vector is zero."""

LARGEST = 1e50
"""Compiled code multiplies these numbers together, and would overlook an obstacle whose products overflow."""

BALL, HIT, CLEAR, CONE, NOTHING = range(5)
"""The kinds of row.

BALL: an obstacle, with its velocity.
HIT: where a beam met an obstacle. It has the beam's direction for a velocity, and all beyond it is unseen.
CLEAR: the same for a beam that met nothing within its range.
CONE: directions in which the robot sees no further than the row's radius. They are those whose cosine with the velocity
    is at least the row's first number.
NOTHING: padding.
"""
