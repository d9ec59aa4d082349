"""Learning a CBF, and measuring how good it is."""
