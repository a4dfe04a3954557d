"""`python -m sweeps` is the `stability` command."""

from sweeps.cli import main

main()
