"""Measuring a CBF: the closed-loop test, the validation protocol, ground truth and plots."""
