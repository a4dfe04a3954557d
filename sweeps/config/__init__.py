"""From what people type to a checked configuration."""

from sweeps.config.schema import Config

__all__ = ["Config"]
