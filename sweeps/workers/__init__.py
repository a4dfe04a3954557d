"""Running a task in a worker, and the interface of a pool of workers."""
