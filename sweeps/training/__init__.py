"""Training with TensorFlow. Besides the examples, no other package imports it."""
