from tests.reporting.samples import mixed, published  # noqa: F401 - fixtures
