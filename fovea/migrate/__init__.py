"""`fovea migrate`: brings half-done runs of format 1 to the present format."""
