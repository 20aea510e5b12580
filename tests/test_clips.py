"""`time_axis=1`: clips and transitions from any container, in any model."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from numpy.lib.stride_tricks import sliding_window_view
from oracles import (
    compute_whiteness_error,
    make_slow_mixture,
    solve_reference_sfa,
    solve_weighted_sfa,
    to_numpy,
)

from keras_powersfa import (
    Calibrate,
    SeriesBatches,
    Slowness,
    SlownessLoss,
    Whitening,
    calibrate,
    solve_readout,
)

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:`shuffle=True` was passed")]
X, _ = make_slow_mixture(900)
CLIPS = X.reshape(-1, 3, 6)
CLIP_DELTAS = solve_reference_sfa(list(CLIPS))[0]
TRANSITIONS = np.stack([X[:-1], X[1:]], axis=1)
# For a few steps, eager execution is faster than compiling, except on JAX.
RUN_EAGERLY = keras.backend.backend() != "jax"


class ListDataset(keras.utils.PyDataset):
    def __init__(self, batches, **kwargs):
        super().__init__(**kwargs)
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def split_batches(arrays):
    return [tuple(array[i : i + 128] for array in arrays) for i in range(0, len(arrays[0]), 128)]


def make_tf_dataset(*arrays):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(arrays if arrays[1:] else arrays[0]).batch(128)


def make_data_loader(*arrays):
    data = pytest.importorskip("torch.utils.data")
    return data.DataLoader(list(zip(*arrays, strict=True)) if arrays[1:] else arrays[0], 128)


CONTAINERS = {
    "arrays": lambda *arrays: arrays if arrays[1:] else arrays[0],
    "tf.data": make_tf_dataset,
    "DataLoader": make_data_loader,
    "PyDataset": lambda *arrays: ListDataset(split_batches(arrays), workers=2),
}


def build_clip_model(output_count=6, clip_length=3):
    keras.utils.set_random_seed(0)
    dense = layers.Dense(output_count, kernel_initializer="orthogonal")
    return keras.Sequential([keras.Input((clip_length, 6)), dense, Whitening()])


@pytest.fixture(scope="module")
def fixed_model():
    """One model for all containers, so that its steps are compiled once."""
    model = build_clip_model()
    loss, metrics = SlownessLoss(time_axis=1), [Slowness(time_axis=1)]
    model.compile(keras.optimizers.SGD(0.0), loss, metrics=metrics, run_eagerly=RUN_EAGERLY)
    return model


@pytest.mark.parametrize("has_targets", [False, True])
@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.slow
def test_each_container_trains_validates_and_calibrates(container, has_targets, fixed_model):
    data = CONTAINERS[container](CLIPS, *[np.arange(len(CLIPS))] * has_targets)
    callback = Calibrate(data, time_axis=1)
    arguments = data if isinstance(data, tuple) else (data,)
    options = {"batch_size": 128} if container == "arrays" else {}
    logs = fixed_model.fit(
        *arguments, validation_data=data, callbacks=[callback], verbose=0, **options
    ).history
    np.testing.assert_allclose(callback.delta_values, CLIP_DELTAS, rtol=1e-4)
    assert logs["val_loss"][0] == pytest.approx(CLIP_DELTAS.sum(), rel=1e-3)
    assert logs["val_slowness"][0] == pytest.approx(CLIP_DELTAS.mean(), rel=1e-3)


@pytest.mark.slow
def test_shuffled_transitions_reach_the_optimum_despite_a_last_batch_of_one():
    model = build_clip_model(3, 2)
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 160)
    model.compile(keras.optimizers.Adam(schedule), SlownessLoss(time_axis=1))
    logs = model.fit(TRANSITIONS[:897], batch_size=128, epochs=20, verbose=0).history
    assert np.isfinite(logs["loss"]).all()
    frame_model = keras.Sequential([keras.Input((6,)), *model.layers])
    assert compute_whiteness_error(to_numpy(frame_model(X))) < 0.2
    deltas = calibrate(model, TRANSITIONS, time_axis=1)
    assert deltas.sum() == pytest.approx(solve_reference_sfa(X)[0][:3].sum(), rel=0.02)
    assert compute_whiteness_error(to_numpy(frame_model(X))) < 0.01


def stack_ends(encoder, inputs):
    return ops.stack([encoder(end) for end in inputs], axis=1)


def apply_to_flattened_time(function, clips):
    return ops.reshape(function(ops.reshape(clips, (-1, 6))), (-1, 2, 3))


CLIP_MODELS = {
    "TimeDistributed": lambda f, w, x: w(layers.TimeDistributed(f)(x)),
    "whitening per step": lambda f, w, x: layers.TimeDistributed(keras.Sequential([f, w]))(x),
    "flattened time": lambda f, w, x: apply_to_flattened_time(lambda rows: w(f(rows)), x),
    "siamese": lambda f, w, x: w(stack_ends(f, x)),
}


@pytest.mark.parametrize("model_type", CLIP_MODELS)
def test_readout_of_each_model_type_is_linear_sfa_of_the_hidden_layer(model_type):
    keras.utils.set_random_seed(0)
    hidden, whitening = layers.Dense(8, "tanh"), Whitening()
    encoder = keras.Sequential([keras.Input((6,)), hidden, layers.Dense(3)])
    inputs, data = keras.Input((2, 6)), TRANSITIONS
    if model_type == "siamese":
        inputs, data = [keras.Input((6,)), keras.Input((6,))], (X[:-1], X[1:])
    model = keras.Model(inputs, CLIP_MODELS[model_type](encoder, whitening, inputs))
    deltas = solve_readout(model, data, time_axis=1)
    expected = solve_weighted_sfa([to_numpy(hidden(X))], [np.ones(len(X))])[2][:3]
    np.testing.assert_allclose(deltas, expected, rtol=1e-3)
    features = to_numpy(whitening(encoder(X)))
    np.testing.assert_allclose(np.mean(np.diff(features, axis=0) ** 2, axis=0), deltas, rtol=1e-3)


def test_recurrent_features_are_white_and_ordered():
    keras.utils.set_random_seed(0)
    recurrent = layers.SimpleRNN(4, return_sequences=True)
    model = keras.Sequential([keras.Input((None, 6)), recurrent, Whitening()])
    deltas = calibrate(model, CLIPS, time_axis=1)
    features = to_numpy(model(CLIPS))
    assert compute_whiteness_error(features.reshape(-1, 4)) < 1e-4
    np.testing.assert_allclose(deltas, solve_reference_sfa(list(features))[0], rtol=1e-4)


@pytest.mark.filterwarnings("ignore:With lag=1")
def test_windows_of_a_sampler_are_clips():
    deltas = calibrate(build_clip_model(), SeriesBatches(X, window=3, lag=1), time_axis=1)
    windows = sliding_window_view(X, 3, axis=0).swapaxes(1, 2)
    np.testing.assert_allclose(deltas, solve_reference_sfa(list(windows))[0], rtol=1e-4)


def test_sample_weights_exclude_pairs_from_the_delta_values():
    model, weights = build_clip_model(), np.arange(len(CLIPS)) % 2
    deltas = calibrate(model, (CLIPS, None, weights), time_axis=1)
    steps = np.diff(to_numpy(model(CLIPS[1::2])), axis=1)
    np.testing.assert_allclose(deltas, np.mean(steps**2, axis=(0, 1)), rtol=1e-4)


def test_infinite_and_single_pass_data():
    model, dataset = build_clip_model(), make_tf_dataset(CLIPS).repeat()
    with pytest.raises(ValueError, match="Pass `steps`"):
        calibrate(model, dataset, time_axis=1)
    generator = (batch for batch in split_batches([CLIPS]))
    for data, steps in [(dataset, 3), (generator, None)]:
        deltas = calibrate(model, data, time_axis=1, steps=steps)
        np.testing.assert_allclose(deltas, CLIP_DELTAS, rtol=1e-4)
    with pytest.raises(ValueError, match="only once"):
        solve_readout(model, (batch for batch in split_batches([CLIPS])), time_axis=1)


def test_data_without_a_time_axis_raises():
    with pytest.raises(TypeError, match="time_axis=1"):
        calibrate(build_clip_model(), CLIPS)
    with pytest.raises(ValueError, match="at least 2 time steps"):
        calibrate(keras.Sequential([Whitening()]), X, time_axis=1)
    inputs = keras.Input((3, 6))
    time_major = Whitening()(ops.reshape(ops.swapaxes(inputs, 0, 1), (-1, 6)))
    model = keras.Model(inputs, ops.swapaxes(ops.reshape(time_major, (3, -1, 6)), 0, 1))
    with pytest.raises(ValueError, match="Whiten after stacking"):
        calibrate(model, CLIPS, time_axis=1)
