"""Training one run, and measuring it."""
