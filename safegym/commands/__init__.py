"""The ``safegym`` command, with a file for each subcommand."""
