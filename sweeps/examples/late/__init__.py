"""Scripts that train well for hundreds of steps and then break. Each takes `--clean`, for the run as it should be."""
