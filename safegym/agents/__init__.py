"""Agents that know nothing of safety: random, adversarial and MPC."""
