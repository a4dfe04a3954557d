"""From what people type to a checked configuration."""

from sweeps.config.schema import Config
from sweeps.config.target import Job, load_job

__all__ = ["Config", "Job", "load_job"]
