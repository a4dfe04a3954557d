"""A guard, argparse, a sibling module, a relative path, and a `build` that is no workload."""

import argparse

from sibling import read
from tensorflow import keras


def build(rate):
    model = keras.Sequential([keras.layers.Dense(1, use_bias=False)])
    model.compile(keras.optimizers.SGD(rate), "mse")
    return model


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", required=True)
    parser.add_argument("--lr", type=float, default=0.01)
    arguments = parser.parse_args()
    x, y, weights = read(arguments.data)
    build(arguments.lr).fit(x, y, 16, sample_weight=weights, shuffle=False)


if __name__ == "__main__":
    main()
