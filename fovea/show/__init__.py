"""`fovea show`: a policy in its modes side by side, with its mask and its saliency."""
