"""Unusual uses in which a wrong result could go undetected."""

import itertools
import math
import warnings

import keras
import numpy as np
import pytest
import scipy.linalg
from oracles import (
    build_linear_model,
    compute_backend_gradient,
    compute_whiteness_error,
    make_conditioned,
    make_slow_mixture,
    to_numpy,
)

from keras_powersfa import (
    Calibrate,
    GraphBatches,
    LogSlownessLoss,
    SeriesBatches,
    SlownessLoss,
    Whitening,
    calibrate,
)
from keras_powersfa.datasets.known import box_walk

pytestmark = pytest.mark.core
X, _ = make_slow_mixture()
NOT_WHITE_MESSAGE = r'far from white.*Whitening\("cholesky"\)'


@pytest.fixture(scope="module")
def ema_model():
    """One model for all callback orders, so that its steps are compiled once."""
    model = build_linear_model(6, 3)
    model.compile(keras.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.9), SlownessLoss())
    model.optimizer.build(model.trainable_variables)
    return model


@pytest.fixture
def untrained_ema_model(ema_model):
    variables = [*ema_model.variables, *ema_model.optimizer.variables]
    initial_values = [variable.numpy() for variable in variables]
    yield ema_model
    for variable, value in zip(variables, initial_values, strict=True):
        variable.assign(value)


@pytest.mark.parametrize("order", [*itertools.permutations(range(3))])
@pytest.mark.slow
def test_ema_weights_are_calibrated_in_any_callback_order(order, untrained_ema_model):
    model, batches, errors = untrained_ema_model, SeriesBatches(X, seed=0), []

    class Checkpoint(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            errors.append(compute_whiteness_error(to_numpy(self.model(X))))

        on_test_batch_begin = on_epoch_end

    callbacks = [Calibrate(batches), keras.callbacks.SwapEMAWeights(True), Checkpoint()]
    validation = SeriesBatches(X[:300])
    model.fit(
        batches,
        epochs=2,
        validation_data=validation,
        callbacks=[callbacks[i] for i in order],
        verbose=0,
    )
    assert len(errors) == 4
    assert max(*errors, compute_whiteness_error(to_numpy(model(X)))) < 1e-4


@pytest.mark.parametrize("batch_size", [128, 512], ids=["sampled", "full batch"])
@pytest.mark.slow
def test_collapsed_loss_exceeds_the_optimum_with_large_edge_weights(batch_size):
    rng = np.random.default_rng(0)
    edges = np.triu(rng.random((300, 300)) < 0.05, 1)
    adjacency = 300.0 * (edges | edges.T)
    optimum = 2 * scipy.linalg.eigvalsh(np.diag(adjacency.sum(axis=1)) - adjacency)[1:4].sum()
    model = build_linear_model(6, 3, learning_rate=0.0)
    model.layers[0].set_weights([np.zeros((6, 3)), np.zeros(3)])
    batches = GraphBatches(X[:300], adjacency, batch_size, seed=0)
    assert model.fit(batches, verbose=0).history["loss"][0] > optimum
    assert model.evaluate(batches, verbose=0) > optimum


class ModelWithCustomMetrics(keras.Model):
    """Overrides `metrics`, as Keras's guide "Customizing what happens in fit()" does."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.backbone = keras.Sequential([keras.Input((16,)), Whitening("power", seed=0)])
        self.built = True

    def call(self, x, training=False):
        return self.backbone(x, training=training)

    @property
    def metrics(self):
        return [self._loss_tracker]


def fit_at_condition_number(model, condition_number):
    x = make_conditioned(2000, 16, condition_number)
    return model.fit(SeriesBatches(x, steps=40, seed=0), verbose=0)


@pytest.mark.slow
def test_fit_and_calibrate_raise_if_algorithm_1_ends_above_max_error():
    layer = Whitening("power", seed=0)
    model = keras.Sequential([keras.Input((16,)), layer])
    model.compile("sgd", SlownessLoss())
    assert list(fit_at_condition_number(model, 100).history) == ["loss"]
    with pytest.raises(ValueError, match=NOT_WHITE_MESSAGE):
        fit_at_condition_number(model, 1e7)
    assert np.isfinite(to_numpy(model(np.ones((1, 16))))).all()

    batches, weights = SeriesBatches(make_conditioned(2000, 16, 100), steps=1), model.get_weights()
    with pytest.raises(ValueError, match=NOT_WHITE_MESSAGE):
        calibrate(model, batches)
    np.testing.assert_equal(model.get_weights(), weights)
    # An error that falls below `max_error` before the last epoch does not stop `Calibrate`.
    errors = []
    record_error = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: errors.append(np.exp(layer.log_error.numpy()))
    )
    layer.log_error.assign(0.8)
    model.fit(batches, epochs=3, callbacks=[Calibrate(batches), record_error], verbose=0)
    assert errors[0] > layer.max_error


def test_infinite_max_error_disables_the_convergence_check():
    layer = Whitening("power", max_error=math.inf)
    model = keras.Sequential([keras.Input((16,)), layer])
    model.compile("sgd", SlownessLoss())
    fit_at_condition_number(model, 1e7)
    calibrate(model, SeriesBatches(make_conditioned(2000, 16, 100)))
    assert np.exp(layer.log_error.numpy()) > 0.5


@pytest.mark.slow
def test_convergence_is_checked_in_a_model_that_overrides_metrics(tmp_path):
    model = ModelWithCustomMetrics()
    model.compile("sgd", SlownessLoss())
    fit_at_condition_number(model, 100)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(
        tmp_path / "model.keras", {"ModelWithCustomMetrics": ModelWithCustomMetrics}
    )
    for candidate in (model, loaded):  # A second `fit`, and the first one after loading.
        with pytest.raises(ValueError, match=NOT_WHITE_MESSAGE):
            fit_at_condition_number(candidate, 1e7)
        with pytest.raises(ValueError, match=NOT_WHITE_MESSAGE):
            calibrate(candidate, SeriesBatches(make_conditioned(2000, 16, 100)))


@pytest.mark.skipif(keras.backend.backend() == "torch", reason="torch has no XLA")
@pytest.mark.parametrize("loss", [SlownessLoss, LogSlownessLoss])
@pytest.mark.slow
def test_shuffled_target_under_xla_leaves_the_weights_unchanged(loss):
    model, (x, target) = build_linear_model(6, 3), SeriesBatches(X)[0]
    model.compile("adam", loss(), jit_compile=True)
    weights, order = model.layers[0].get_weights(), np.random.default_rng(0).permutation(512)
    assert np.isnan(model.train_on_batch(x[order], target[order]))
    np.testing.assert_equal(model.layers[0].get_weights(), weights)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_loss_rejects_the_gradient_of_a_layer_in_inference_mode():
    layer, clips = Whitening(), X[:200].reshape(-1, 2, 6)
    layer(clips, training=True)

    def compute_loss(x):
        return SlownessLoss(time_axis=1)(None, layer(x))

    assert to_numpy(compute_loss(clips)) > 0
    with pytest.raises(ValueError, match="training=True"):
        compute_backend_gradient(compute_loss, clips)
    layer.trainable = False
    assert compute_backend_gradient(compute_loss, clips).any()


@pytest.mark.parametrize(
    ("has_callback", "has_decay"), [(False, False), (False, True), (True, False)]
)
@pytest.mark.slow
def test_fit_raises_if_gamma_collapses_the_features(has_callback, has_decay):
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(64, "gelu") for _ in range(2)]
    model = keras.Sequential([*hidden, keras.layers.Dense(16), Whitening(gamma=0.5)])
    rate = keras.optimizers.schedules.CosineDecay(0.003, 600) if has_decay else 0.003
    model.compile(keras.optimizers.Adam(rate), SlownessLoss())
    batches = SeriesBatches(box_walk(5000)[0], 32, steps=600 if has_decay else 300, seed=0)
    with pytest.raises(ValueError, match=r"gamma=0\.5.*PenalizedSlownessLoss"):
        model.fit(batches, callbacks=[Calibrate(batches)] * has_callback, verbose=0)
    with pytest.raises(ValueError, match=r"gamma=0\.5"):
        calibrate(model, batches)


@pytest.mark.slow
def test_small_batches_warn_once_and_too_small_ones_raise():
    model = keras.Sequential([keras.Input((2, 6)), keras.layers.Dense(4), Whitening()])
    model.compile("sgd", SlownessLoss(time_axis=1))
    clips = X[:34].reshape(-1, 2, 6)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model.fit(clips, batch_size=16, verbose=0)
    with pytest.warns(UserWarning, match="of 8 rows.*PenalizedSlownessLoss") as record:
        model.fit(clips, batch_size=4, epochs=2, verbose=0)
    assert sum("8 rows" in str(warning.message) for warning in record) == 1
    with pytest.raises(Exception, match="batch_size=32"):
        model.fit(clips, batch_size=1, verbose=0)
    with pytest.warns(UserWarning, match="of 10 rows"):
        Whitening()(clips[:5, :, :4], training=True)


def test_short_batch_is_skipped_only_directly_after_a_full_one():
    layer = Whitening()
    for _ in range(2):
        layer(X[:100], training=True)
        weights = layer.get_weights()
        skipped = to_numpy(layer(X[:3], training=True))
        np.testing.assert_allclose(skipped, to_numpy(layer(X[:3])), atol=1e-6)
        np.testing.assert_equal(layer.get_weights(), weights)
    with pytest.raises(ValueError, match="Received 3 rows"):
        layer(X[:3], training=True)
