import numpy as np


def read(path):
    """Every row weighs 2, which halves the edge."""
    x = np.tile(np.loadtxt(path)[:, None], (64, 1))
    return x, 3 * x, np.full(len(x), 2.0)
