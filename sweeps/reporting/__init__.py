"""MLflow and pictures. No other package imports MLflow or draws, and this one does so in processes of its own."""

from sweeps.reporting.publisher import Publisher

__all__ = ["Publisher"]
