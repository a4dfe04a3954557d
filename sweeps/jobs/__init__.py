"""Sweeps as seen from outside: finding, submitting, following and stopping them."""
