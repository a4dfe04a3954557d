"""Run a user's script up to its call of `fit`. Nothing here imports TensorFlow before the script does."""
