"""The QP, the torch layer, the safety filter and its wrappers."""
