"""Independent float64 reference implementations, and test data with known slow sources."""

import keras
import numpy as np
import scipy.linalg
from scipy.signal import lfilter

from keras_powersfa import SlownessLoss, Whitening


def to_numpy(tensor):
    return np.asarray(keras.ops.convert_to_numpy(tensor), dtype=float)


def compute_covariance(x):
    return np.atleast_2d(np.cov(np.asarray(x, float), rowvar=False, bias=True))


def compute_whiteness_error(y):
    return np.abs(compute_covariance(y) - np.eye(y.shape[1])).max()


def compute_correlations(a, b):
    """Return the correlation of each column of `a` with the same column of `b`."""
    return np.array([np.corrcoef(u, v)[0, 1] for u, v in zip(a.T, b.T, strict=True)])


def make_conditioned(n_rows, n_features, condition_number, seed=0):
    """Return float32 rows whose covariance has the given `condition_number`."""
    rng = np.random.default_rng(seed)
    rotation = np.linalg.qr(rng.normal(size=(n_features, n_features)))[0]
    standard_deviations = np.geomspace(1, condition_number**-0.5, n_features)
    rows = rng.normal(size=(n_rows, n_features)) * standard_deviations @ rotation
    return rows.astype("float32")


def run_algorithm_1(C, starts, n_iterations):
    """Return the whitening matrix of covariance `C`, by the paper's pseudocode line by line."""
    W = np.zeros_like(C)
    for i in range(len(C)):
        r = starts[i]
        for _ in range(n_iterations):
            r = C @ r / np.linalg.norm(C @ r)
        eigenvalue = np.linalg.norm(C @ r)
        C = C - eigenvalue * np.outer(r, r)
        W[i] = r / np.sqrt(eigenvalue)
    return W


def compute_reference_whitening(C, method):
    if method == "cholesky":
        return np.linalg.inv(np.linalg.cholesky(C))
    eigenvalues, eigenvectors = np.linalg.eigh(C)
    return eigenvectors / np.sqrt(eigenvalues) @ eigenvectors.T


def get_paired_rows(recordings, lag=1):
    """Return the rows that belong to at least one pair at `lag`."""
    return np.array(
        [
            row
            for recording in recordings
            for index, row in enumerate(recording)
            if index >= lag or index + lag < len(recording)
        ]
    )


def make_autoregressive(n_rows, autocorrelations, seed=0):
    """Return Gaussian AR(1) sources of unit variance with these lag-1 `autocorrelations`."""
    rng = np.random.default_rng(seed)
    columns = [
        lfilter([np.sqrt(1 - rho * rho)], [1, -rho], rng.normal(size=n_rows))
        for rho in autocorrelations
    ]
    return np.stack(columns, axis=1)


def make_rotation(row_count=50_000, frequency=0.3, timescale=200, seed=0):
    """Return a drifting, diffusing point on a circle, and two noise columns."""
    rng = np.random.default_rng(seed)
    phase = np.cumsum(frequency + np.sqrt(2 / timescale) * rng.normal(size=row_count))
    return np.c_[np.cos(phase), np.sin(phase), rng.normal(size=(row_count, 2))]


def solve_reference_sfa(recordings, lag=1):
    """Return the Δ-values and projection vectors (columns) of the generalised eigenproblem."""
    recordings = recordings if isinstance(recordings, list) else [recordings]
    differences = np.concatenate([x[lag:].astype(float) - x[:-lag] for x in recordings])
    covariance = compute_covariance(get_paired_rows(recordings, lag))
    return scipy.linalg.eigh(differences.T @ differences / len(differences), covariance)


def make_slow_mixture(n_rows=3000, n_noise=3, seed=0):
    """Return a linear mixture of three sine waves and noise, and the waves, slowest first."""
    rng = np.random.default_rng(seed)
    sources = np.sin(np.outer(np.arange(n_rows), [0.02, 0.11, 0.37]) + np.array([0.0, 1.0, 2.0]))
    latent = np.hstack([sources, rng.normal(size=(n_rows, n_noise))])
    width = latent.shape[1]
    rotation = np.linalg.qr(rng.normal(size=(width, width)))[0]
    return (latent @ rotation * np.linspace(1, 2, width)).astype("float32"), sources


def make_padded_clips(seed=0):
    """Return off-centre clips of 5 to 10 steps padded with zeros, their mask and slow source."""
    rng = np.random.default_rng(seed)
    slow, fast = np.sin(np.arange(10_000) / 50), rng.uniform(-1, 1, 10_000)
    clips = np.c_[slow + 3 * fast**2, fast].reshape(-1, 10, 2) + 3
    mask = np.arange(10) < rng.integers(5, 11, len(clips))[:, None]
    return (clips * mask[..., None]).astype("float32"), mask, slow.reshape(-1, 10)


def build_linear_model(n_inputs, n_outputs, whitening=None, learning_rate=0.03, **compile_options):
    keras.utils.set_random_seed(0)
    layers = [keras.Input((n_inputs,)), keras.layers.Dense(n_outputs), whitening or Whitening()]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.Adam(learning_rate), SlownessLoss(), **compile_options)
    return model


def compute_backend_gradient(function, x):
    """Return the gradient of a scalar `function` at `x`, by the backend's autodiff."""
    x = keras.ops.convert_to_tensor(x)
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(x)
            value = function(x)
        return to_numpy(tape.gradient(value, x))
    if keras.backend.backend() == "jax":
        import jax

        with keras.StatelessScope():
            return to_numpy(jax.grad(function)(x))
    x = x.clone().requires_grad_()
    function(x).backward()
    return to_numpy(x.grad)


def compute_finite_differences(function, x, step=1e-6):
    x = np.asarray(x, float)
    perturbations = step * np.eye(x.size).reshape(-1, *x.shape)
    differences = [function(x + dx) - function(x - dx) for dx in perturbations]
    return np.reshape(differences, x.shape) / (2 * step)


def solve_weighted_sfa(recordings, weights, lag=1):
    """Return the mean, covariance and Δ-values, giving both rows of a pair the pair's weight."""
    earlier = np.concatenate([x[:-lag] for x in recordings]).astype(float)
    later = np.concatenate([x[lag:] for x in recordings]).astype(float)
    pair_weights = np.concatenate([recording_weights[:-lag] for recording_weights in weights])
    rows, row_weights = np.r_[earlier, later], np.r_[pair_weights, pair_weights]
    differences = later - earlier
    covariance = np.atleast_2d(np.cov(rows.T, aweights=row_weights, bias=True))
    difference_covariance = differences.T * pair_weights @ differences / pair_weights.sum()
    deltas = scipy.linalg.eigvalsh(difference_covariance, covariance)
    return np.average(rows, 0, row_weights), covariance, deltas


def get_expected_failed_checks(estimator):
    """Return the scikit-learn checks that no time-series estimator can pass, with reasons."""
    reason = "The check replaces weights by repeated, shuffled rows, which changes the pairs."
    return {
        f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")
    }
