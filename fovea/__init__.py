"""The `fovea` command: everything that is done to a finished run, or to many."""
