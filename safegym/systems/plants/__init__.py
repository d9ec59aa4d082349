"""The built-in plants, a file for each."""
