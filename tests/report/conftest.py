from tests.report.samples import eight, mixed, published  # noqa: F401 - fixtures
