"""From traced equations to NumPy, torch and machine code. Every private use of numba is in this package."""
