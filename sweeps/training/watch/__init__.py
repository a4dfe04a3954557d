"""Watching a real call of `fit`: the guarded step, its post-mortem and recovery."""
