"""`fovea check`: what this machine has, and whether each script trains on it."""
