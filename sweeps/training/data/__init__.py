"""The user's data, whatever its form, as batches."""
