"""Workers on Ray. No other package imports it, and it runs in processes of its own."""

from sweeps.cluster.pool import RayPool

__all__ = ["RayPool"]
