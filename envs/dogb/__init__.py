"""DOGB, reconstructed from EAGLE's paper: a drawer to open, in MuJoCo or in Isaac Sim."""
