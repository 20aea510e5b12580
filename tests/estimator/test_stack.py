"""The parts of the stacked training step, against finite differences and Keras."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras import ops
from oracles import make_autoregressive

from keras_powersfa._data.series.dataset import read_series
from keras_powersfa.estimator.datasets import SeriesDataset
from keras_powersfa.estimator.models.blocks import build_linear_model
from keras_powersfa.estimator.models.products import build_product_model
from keras_powersfa.estimator.training import muon
from keras_powersfa.estimator.training.objective import compute_output_gradient
from keras_powersfa.estimator.training.sampler import StackSampler, make_row_reader

pytestmark = pytest.mark.core


def to_tensor(values):
    return ops.convert_to_tensor(np.asarray(values, np.float32))


def make_dataset(x, lag=1):
    series = read_series(x, lag)
    return SeriesDataset(recordings=series.recordings, pairs=series.pairs)


@pytest.mark.parametrize("is_logarithmic", [False, True])
@pytest.mark.parametrize("condition", [1, 1e5])
def test_output_gradient_matches_finite_differences(is_logarithmic, condition):
    def compute_loss(y, weights):
        steps = np.roll(y, -1, axis=0) - y
        step_covariance = steps.T * weights @ steps / weights.sum()
        deltas = np.linalg.eigvals(np.linalg.solve(np.cov(y.T, bias=True), step_covariance)).real
        return np.sum(np.log(deltas) if is_logarithmic else deltas)

    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.normal(size=(3, 3)))[0]
    mixing = axes * np.geomspace(1, condition**-0.5, 3) @ axes.T
    sources = np.stack([make_autoregressive(200, [0.99, 0.9, 0], seed) for seed in range(2)])
    outputs, weights = sources @ mixing + 1, rng.random((2, 200)) * (np.arange(200) % 4 < 3)
    gradients = compute_output_gradient(to_tensor(outputs), to_tensor(weights), is_logarithmic)
    for y, w, gradient in zip(outputs, weights, ops.convert_to_numpy(gradients), strict=True):
        directions = 1e-5 * rng.normal(size=(10, *y.shape)) @ mixing
        expected = [(compute_loss(y + d, w) - compute_loss(y - d, w)) / 2 for d in directions]
        actual = np.sum(directions * gradient, axis=(1, 2))
        assert np.linalg.norm(actual - expected) < 5e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (5,)])
def test_updates_match_those_of_keras(shape):
    rng = np.random.default_rng(0)
    initial, gradients = rng.normal(size=(2, *shape)), rng.normal(size=(3, 2, *shape))
    weights, moments = to_tensor(initial), [to_tensor(0 * initial)] * 2
    variable = keras.Variable(initial[1].astype("float32"))
    optimizer = keras.optimizers.Muon(
        0.1, adam_beta_2=0.99, adam_weight_decay=None, weight_decay=0.2, momentum=0.9, ns_steps=4
    )
    config = SimpleNamespace(weight_decay=0.2, momentum=0.9)
    for step_number, gradient in enumerate(gradients, 1):
        arguments = weights, to_tensor(gradient), moments, to_tensor(0.1)
        if len(shape) == 2:
            weights, moments = muon.update_matrices(*arguments, config)
        else:
            weights, moments = muon.update_vectors(*arguments, to_tensor(step_number))
        optimizer.apply([to_tensor(gradient[1])], [variable])
    np.testing.assert_allclose(ops.convert_to_numpy(weights)[1], variable.numpy(), atol=2e-3)


@pytest.mark.parametrize("lag", [1, 3])
def test_each_network_draws_its_own_pairs_evenly(lag):
    dataset = make_dataset([np.zeros((300, 1)), np.zeros((500, 1))], lag=lag)
    halves = [dataset.select_pairs(dataset.pairs.slice_pairs(i, i + 390)) for i in (0, 400)]
    rows, weights = StackSampler(halves, 64).draw_batches(200, np.random.default_rng(0))
    for index, half in enumerate(halves):
        is_start = weights[:, index] > 0
        starts, ends = rows[:, index][is_start], np.roll(rows[:, index], -1, axis=1)[is_start]
        assert (ends - starts == lag).all()
        unique_starts, counts = np.unique(starts, return_counts=True)
        np.testing.assert_array_equal(unique_starts, half.pairs.get_start_indices(np.arange(390)))
        assert counts.std() < 0.1 * counts.mean()


@pytest.mark.parametrize("max_values", [0, 1000])
@pytest.mark.parametrize("factors", [(2, 2), (2, 3)])
def test_rows_on_the_device_equal_those_read_for_each_batch(max_values, factors):
    x = np.random.default_rng(0).normal(size=(100, 2)).astype("float32")
    encoded = {
        factor: make_dataset(x).attach_encoder(
            build_linear_model((2,), factor * np.eye(2)), max_values
        )
        for factor in factors
    }
    rows = np.array([[5, 99, 0], [7, 7, 50]])
    inputs = make_row_reader([encoded[factor] for factor in factors])(rows)
    expected = x[rows] * np.array(factors)[:, None, None]
    np.testing.assert_allclose(ops.convert_to_numpy(inputs), expected, rtol=1e-6)


def test_products_are_the_slowest_ones_of_clipped_factors():
    training, x = np.random.default_rng(0).uniform(-1, 2, (2, 50, 4)) * [[[1]], [[3]]]
    model = build_product_model(np.eye(3, 4), np.array([0.1, 1.0, 0.15]), [training])
    a, b, c, _ = np.clip(x, training.min(axis=0), training.max(axis=0)).T
    expected = np.c_[x, a * a, a * c, c * c, a * b, b * c, b * b]
    np.testing.assert_allclose(ops.convert_to_numpy(model(x)), expected, atol=1e-5)
