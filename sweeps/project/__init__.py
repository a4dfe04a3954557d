"""The user's code: where it is, loading it, sending it to other machines, and whether it has changed."""
