"""The ways to watch a real run: the callback, and a script under `stability watch`."""
