"""Building the user's model, and putting settings on it."""
