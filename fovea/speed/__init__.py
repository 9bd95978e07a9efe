"""`fovea speed`: what updates, environment steps and evaluation cost."""
