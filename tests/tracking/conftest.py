from tests.faults.servers import server  # noqa: F401 - a fixture
from tests.report.samples import eight, mixed, published  # noqa: F401 - fixtures
