from tests.report.samples import mixed, published  # noqa: F401 - fixtures
