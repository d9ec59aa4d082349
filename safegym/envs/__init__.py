"""Gymnasium envs: tasks, the single and the vector env, and their drawing."""
