from tests.faults.servers import server

__all__ = ["server"]
