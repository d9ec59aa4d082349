"""CBFs and systems in forms that run without this package."""
