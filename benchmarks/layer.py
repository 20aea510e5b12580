"""Forward and backward time of `Whitening` on TensorFlow, against a baseline and a lower bound.

Usage: python benchmarks/layer.py [--xla] [--rows 4096] [--features 5 10 ...]
"""

import argparse

import tensorflow as tf
from autodiff import make_batch, make_step
from timing import compare_times, print_header, print_row

from keras_powersfa import Whitening
from keras_powersfa.solvers import METHODS

# With more features, the baseline's gradient tape takes gigabytes.
MAX_BASELINE_FEATURES = 128


def whiten_with_nested_loops(x, n_iterations=100):
    """The baseline: Algorithm 1 as two nested graph loops, in the paper's notation."""
    feature_count = x.shape[1]
    centered = x - tf.reduce_mean(x, axis=0)
    covariance = tf.matmul(centered, centered, transpose_a=True) / x.shape[0]

    def extract_eigenvector(i, C, W):
        start = tf.random.uniform((feature_count, 1), -1, 1)
        _, r = tf.while_loop(
            lambda j, _: j < n_iterations,
            lambda j, r: (j + 1, tf.math.l2_normalize(C @ r)),
            (0, start),
        )
        eigenvalue = tf.norm(C @ r)
        new_row = tf.one_hot(i, feature_count)[:, None] * tf.transpose(r) / tf.sqrt(eigenvalue)
        return i + 1, C - eigenvalue * r * tf.transpose(r), W + new_row

    initial_state = (0, covariance, tf.zeros_like(covariance))
    _, _, W = tf.while_loop(lambda i, *_: i < feature_count, extract_eigenvector, initial_state)
    return tf.matmul(centered, W, transpose_b=True)


def compute_matrix_products(x):
    """The lower bound: only the covariance and projection products, without a factorisation."""
    return x @ tf.matmul(x, x, transpose_a=True)


def run_xla_benchmark(row_count, feature_counts):
    print_header("e", *(f'`"{method}"`: ms, and with XLA ÷ without' for method in METHODS))
    for feature_count in feature_counts:
        x, cells = make_batch(row_count, feature_count, 1e2), []
        for method in METHODS:
            steps = (make_step(Whitening(method), x, xla=xla) for xla in (False, True))
            graph_seconds, xla_seconds = compare_times(*steps, min_rounds=1)
            cells.append(f"{1e3 * graph_seconds:.1f}, {xla_seconds / graph_seconds:.2f}")
        print_row(feature_count, *cells)


def run_baseline_benchmark(row_count, feature_counts):
    print_header(
        "e",
        "default, ms",
        "baseline ÷ default",
        "default ÷ lower bound",
        "the same, ill-conditioned",
        'baseline ÷ `"power"`',
    )
    for feature_count in feature_counts:
        x = make_batch(row_count, feature_count, 1e2)
        ill_conditioned_x = make_batch(row_count, feature_count, 1e7)
        default_seconds, ill_conditioned_seconds, lower_bound_seconds = compare_times(
            make_step(Whitening(), x),
            make_step(Whitening(), ill_conditioned_x),
            make_step(compute_matrix_products, x),
            min_seconds=4,
        )
        default_speedup = power_speedup = ""
        if feature_count <= MAX_BASELINE_FEATURES:
            baseline_seconds, power_seconds = compare_times(
                make_step(whiten_with_nested_loops, x), make_step(Whitening("power"), x)
            )
            default_speedup = baseline_seconds / default_seconds
            power_speedup = baseline_seconds / power_seconds
        print_row(
            feature_count,
            1e3 * default_seconds,
            default_speedup,
            default_seconds / lower_bound_seconds,
            ill_conditioned_seconds / lower_bound_seconds,
            power_speedup,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument(
        "--features", type=int, nargs="+", default=[5, 10, 32, 40, 64, 100, 128, 256, 512]
    )
    parser.add_argument("--xla", action="store_true", help="compare each method under XLA")
    options = parser.parse_args()
    run_benchmark = run_xla_benchmark if options.xla else run_baseline_benchmark
    run_benchmark(options.rows, options.features)


if __name__ == "__main__":
    main()
