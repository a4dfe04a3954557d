"""Reading that keeps the parallelism which `fit` gives a pipeline, and overlaps with training."""

import multiprocessing
import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

# For `tf.data`, a pool of this size has as many threads as the machine has cores.
ALL_CORES = 0

T = TypeVar("T")
_dataset: Any = None  # in a process that fetches batches


@dataclass(frozen=True, kw_only=True)
class Fetching:
    """How a `PyDataset` wants its batches fetched. The names and defaults are Keras's."""

    workers: int = 1
    use_multiprocessing: bool = False
    max_queue_size: int = 10

    @classmethod
    def of(cls, dataset: Any, fit_arguments: Mapping[str, Any]) -> "Fetching":
        """Keras 3 keeps these on the dataset, and Keras 2 takes them in `fit`."""
        own = {name: getattr(dataset, name) for name in vars(cls()) if hasattr(type(dataset), name)}
        return cls(**own | {name: fit_arguments[name] for name in vars(cls()) if name in fit_arguments})

    def futures(self, dataset: Any, indices: Iterable[int]) -> Iterator[Future[Any]]:
        """One for each batch, in order. Workers start anew for each epoch, so that they see what its end changed."""
        pool: Executor = ThreadPoolExecutor(self.workers)
        if self.use_multiprocessing:
            pool = ProcessPoolExecutor(self.workers, multiprocessing.get_context("fork"), _adopt, (dataset,))
        fetch = _fetch if self.use_multiprocessing else dataset.__getitem__
        waiting: deque[Future[Any]] = deque()
        try:
            for index in indices:
                waiting.append(pool.submit(fetch, index))
                if len(waiting) > max(self.max_queue_size, self.workers):
                    yield waiting.popleft()
            while waiting:
                yield waiting.popleft()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _adopt(dataset: Any) -> None:
    global _dataset
    _dataset = dataset
    random.seed()  # Forked processes would all draw the same augmentations.
    np.random.seed()


def _fetch(index: int) -> Any:
    return _dataset[index]


def with_own_threads(data: Any) -> Any:
    """A worker's share of the cores limits TensorFlow's threads, which a `tf.data` pipeline would otherwise share."""
    if not isinstance(data, tf.data.Dataset) or data.options().threading.private_threadpool_size is not None:
        return data
    options = tf.data.Options()
    options.threading.private_threadpool_size = ALL_CORES
    return data.with_options(options)


def one_ahead(items: Iterator[T]) -> Iterator[T]:
    """The same items, each made in another thread while the one before is in use. None of them may be None.

    The reader is always exactly one item ahead, so where a stream stands afterwards does not depend on timing.
    """

    def make() -> T | None:
        with tf.device("CPU"):
            return next(items, None)

    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(make)
        while (item := coming.result()) is not None:
            coming = thread.submit(make)
            yield item
