"""Series whose slowest features are known exactly, to evaluate a method by more than its Δ.

Each generator returns the rows and their true features, slowest first. `seed` determines the
trajectory and the noise, but not the system's parameters, so fit on one seed and score on another.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, signal, special

from keras_powersfa._data.validation import validate_integer

Problem = tuple[np.ndarray, np.ndarray]


def unexplained_variance(truth: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Return, for each column of `truth`, 1 − R² of its best linear prediction from `features`.

    Example:
        >>> x, sine = hidden_sine()
        >>> unexplained_variance(sine, x).round(1)
        array([0.6])
    """
    basis = linalg.orth(features - features.mean(axis=0, dtype=float))
    centered = truth - truth.mean(axis=0)
    return np.mean((centered - basis @ (basis.T @ centered)) ** 2, axis=0) / truth.var(axis=0)


def _generate_ar1(
    rng: np.random.Generator, n_rows: int, autocorrelations: Sequence[float]
) -> np.ndarray:
    """Return one stationary Gaussian AR(1) column of unit variance per lag-1 autocorrelation."""
    innovations = rng.standard_normal((validate_integer("n_rows", n_rows), len(autocorrelations)))
    innovations[1:] *= np.sqrt(1 - np.square(autocorrelations))
    for column, autocorrelation in zip(innovations.T, autocorrelations, strict=True):
        column[:] = signal.lfilter([1], [1, -autocorrelation], column)
    return innovations


def _find_slowest_orders(rates: np.ndarray, power: int, count: int) -> np.ndarray:
    """Return the `count` orders (i, j) ≠ (0, 0) with the smallest Σ rate × order^power."""
    orders = np.indices((validate_integer("n_features", count) + 1,) * 2).reshape(2, -1).T
    return orders[np.argsort(orders**power @ rates, kind="stable")[1 : count + 1]]


def compute_standing_waves(positions: ArrayLike, speeds: ArrayLike, n_features: int) -> np.ndarray:
    """Return cos(iπx) cos(jπy), the slowest functions of a reflecting walk in the unit square.

    Args:
        positions: Rows of (x, y).
        speeds: The standard deviation of a step in x and in y, which sets the order.
        n_features: The number of waves.

    Example:
        >>> compute_standing_waves([[0, 1]], [0.1, 0.3], 3)
        array([[ 1.,  1., -1.]])
    """
    x, y = np.pi * np.transpose(positions)
    i, j = _find_slowest_orders(np.square(speeds), 2, n_features).T
    return np.cos(np.outer(x, i)) * np.cos(np.outer(y, j))


def box_walk(n_rows: int = 50_000, n_features: int = 4, *, seed: int = 0) -> Problem:
    """A reflecting random walk in a square and three fast variables, in 30 noisy mixtures.

    The true features are the square's standing waves, cos(iπx) cos(jπy).

    Example:
        >>> x, truth = box_walk(1000, 4)
        >>> x.shape, truth.shape
        ((1000, 30), (1000, 4))
    """
    rng, speeds = np.random.default_rng(seed), np.array([0.03, 0.04])
    path = rng.random(2) + np.cumsum(speeds * _generate_ar1(rng, n_rows, [0, 0]), axis=0)
    positions = np.arccos(np.cos(np.pi * path)) / np.pi
    latents = np.sqrt(12) * (np.hstack([positions, rng.random((n_rows, 3))]) - 0.5)
    system_rng = np.random.default_rng(1)
    weights, bias = system_rng.standard_normal((5, 64)), system_rng.normal(0, 0.5, 64)
    activations = np.tanh(latents @ weights + bias)
    x = activations @ system_rng.normal(0, 1 / 8, (64, 30)) + rng.normal(0, 0.01, (n_rows, 30))
    return x, compute_standing_waves(positions, speeds, n_features)


def bent_gaussian(n_rows: int = 50_000, n_features: int = 5, *, seed: int = 0) -> Problem:
    """Two Gaussian AR(1) processes a and b, observed as a and b + a², plus four noise columns.

    The true features are products of Hermite polynomials of a and b, which have heavy tails.

    Example:
        >>> x, truth = bent_gaussian(1000, 5)
        >>> x.shape, truth.shape
        ((1000, 6), (1000, 5))
    """
    autocorrelations = np.array([0.98, 0.95])
    x = _generate_ar1(np.random.default_rng(seed), n_rows, [*autocorrelations, 0, 0, 0, 0])
    i, j = _find_slowest_orders(-np.log(autocorrelations), 1, n_features).T
    truth = special.eval_hermitenorm(i, x[:, :1]) * special.eval_hermitenorm(j, x[:, 1:2])
    x[:, 1] += x[:, 0] ** 2
    return x, truth


def four_wells(n_rows: int = 200_000, *, seed: int = 0) -> Problem:
    """Rare jumps between four wells of a 1D potential, perturbed by an observed fast column.

    It is a Metropolis chain on 100 sites, sampled every 20 steps. The three true features have
    timescales of 229.4, 33.2 and 16.6 rows.

    Example:
        >>> x, truth = four_wells(1000)
        >>> x.shape, truth.shape
        ((1000, 4), (1000, 3))
    """
    sites = np.linspace(-1, 1, 100)
    barriers = [(3.2, 0.0, 80), (0.8, 0.5, 80), (2.0, -0.5, 40)]
    energy = 4 * sites**8 + sum(h * np.exp(-k * (sites - centre) ** 2) for h, centre, k in barriers)
    p_up, p_down = (np.exp(-np.maximum(sign * np.diff(energy), 0)) / 2 for sign in (1, -1))
    p_stay = 1 - np.append(p_up, 0) - np.append(0, p_down)
    # Detailed balance makes the chain similar to a symmetric matrix.
    eigenvalues, eigenvectors = linalg.eigh_tridiagonal(p_stay, np.sqrt(p_up * p_down))
    sqrt_density = np.exp(-energy / 2)
    symmetric = eigenvectors * eigenvalues**20 @ eigenvectors.T
    transition_cdf = np.cumsum(symmetric * sqrt_density / sqrt_density[:, None], axis=1)[:, :-1]

    rng = np.random.default_rng(seed)
    fast = _generate_ar1(rng, n_rows, [0, 0, 0])
    path, site = np.empty(n_rows, int), 30
    for row, uniform_sample in enumerate(rng.random(n_rows)):
        site = path[row] = transition_cdf[site].searchsorted(uniform_sample)
    x = np.column_stack([sites[path] + 0.3 * np.sin(2 * fast[:, 0]), fast])
    return x, (eigenvectors[:, [-2, -3, -4]] / sqrt_density[:, None])[path]


def hidden_sine(
    n_rows: int = 10_000, *, n_correlated: int = 0, n_noise: int = 0, seed: int = 0
) -> Problem:
    """A sine added to the square of a fast column, plus autocorrelated and white noise columns.

    Example:
        >>> x, truth = hidden_sine(1000, n_noise=3)
        >>> x.shape, truth.shape
        ((1000, 5), (1000, 1))
    """
    rng = np.random.default_rng(seed)
    nuisance_columns = _generate_ar1(rng, n_rows, [0] * n_noise + [0.9] * n_correlated)
    sine, fast = np.sin(np.arange(n_rows) / 50), rng.uniform(-1, 1, n_rows)
    return np.column_stack([sine + 3 * fast**2, fast, nuisance_columns]), sine[:, None]


def carrier(n_rows: int = 10_000, *, seed: int = 0) -> Problem:
    """A sine as the amplitude of a signal whose sign alternates per row, plus a noise column.

    Example:
        >>> x, truth = carrier(1000)
        >>> x.shape, truth.shape
        ((1000, 2), (1000, 1))
    """
    x = _generate_ar1(np.random.default_rng(seed), n_rows, [0, 0]) * [0.05, 1]
    sine = np.sin(np.arange(n_rows) / 50)
    x[:, 0] += np.where(np.arange(n_rows) % 2, -1, 1) * (2 + sine)
    return x, sine[:, None]


def driven_logistic_map(n_rows: int = 20_000, *, seed: int = 0) -> Problem:
    """A chaotic logistic map whose growth rate follows a sine. No single row determines the sine.

    Example:
        >>> x, truth = driven_logistic_map(1000)
        >>> x.shape, truth.shape
        ((1000, 1), (1000, 1))
    """
    force = np.sin(np.arange(validate_integer("n_rows", n_rows)) / 100)
    x, value = np.empty((n_rows, 1)), np.random.default_rng(seed).uniform(0.2, 0.8)
    for row, rate in enumerate(3.7 + 0.15 * force):
        value = x[row] = rate * value * (1 - value)
    return x, force[:, None]


def two_sources(n_rows: int = 50_000, *, seed: int = 0) -> Problem:
    """Independent AR(1) processes with timescales of 200 and 20 rows, in six noisy mixtures.

    It returns the two sources. Nine harmonics of the first are slower than the second.

    Example:
        >>> x, truth = two_sources(1000)
        >>> x.shape, truth.shape
        ((1000, 6), (1000, 2))
    """
    rng, system_rng = np.random.default_rng(seed), np.random.default_rng(2)
    sources = _generate_ar1(rng, n_rows, np.exp([-1 / 200, -1 / 20]).tolist())
    weights, bias = system_rng.normal(0, 0.7, (2, 16)), system_rng.normal(0, 0.5, 16)
    activations = np.tanh(sources @ weights + bias)
    x = activations @ system_rng.standard_normal((16, 6)) + rng.normal(0, 0.01, (n_rows, 6))
    return x, sources
