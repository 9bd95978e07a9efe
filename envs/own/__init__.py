"""A user's own environment and expert, fitted to what the scripts expect."""
