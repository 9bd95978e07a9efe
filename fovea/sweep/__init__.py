"""`fovea sweep`: many runs, on this machine or on Slurm."""
