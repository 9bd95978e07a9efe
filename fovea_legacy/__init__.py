"""What a release of fovea offered and no preset uses. Scripts import it only when asked."""
