"""Processes, their environment and signals, and credentials."""
