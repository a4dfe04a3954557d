"""Workers, and jobs on Ray and Slurm. No other package imports Ray, and it runs in processes of its own."""

from sweeps.cluster.local_pool import pool_here
from sweeps.cluster.messages import Cluster
from sweeps.cluster.pool import RayPool

__all__ = ["Cluster", "RayPool", "pool_here"]
