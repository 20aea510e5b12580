"""`fit` and `calibrate` raise for misleading features, and accept the valid form of each model."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from numpy.lib.stride_tricks import sliding_window_view
from oracles import compute_correlations, make_autoregressive, make_padded_clips, to_numpy

from keras_powersfa import SlownessLoss, Whitening, calibrate
from keras_powersfa.batches.reading import Batch
from keras_powersfa.calibration.checks import check_model
from keras_powersfa.calibration.probe import Probe

pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True` was passed")
NOISE = np.random.default_rng(0).normal(size=(400, 8, 2)).astype("float32")
SLOW = np.sin(np.arange(6000) / 150) + 0.05 * np.random.default_rng(0).normal(size=6000)
TWO_SPEEDS = np.c_[SLOW, make_autoregressive(6000, [0.9], seed=1)] @ [[1, 0.5], [-0.7, 1]]
TWO_SPEED_CLIPS = sliding_window_view(TWO_SPEEDS, 4, axis=0).swapaxes(1, 2).astype("float32")


def build_model(clip_shape, *model_layers, learning_rate=0.03):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(clip_shape), *(make() for make in model_layers)])
    model.compile(keras.optimizers.Adam(learning_rate), SlownessLoss(time_axis=1))
    return model


def make_dense():
    return layers.Dense(1)


class ClipBatches(keras.utils.PyDataset):
    def __init__(self, clips, batch_size):
        super().__init__()
        self.batches = np.split(clips, len(clips) // batch_size)

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return (self.batches[index],)


@pytest.mark.core
@pytest.mark.slow
def test_lstm_that_holds_its_output_through_a_clip_raises():
    model = build_model(
        (8, 2), lambda: layers.LSTM(8, return_sequences=True), make_dense, Whitening
    )
    with pytest.raises(ValueError, match=r"slow whatever the data.*window="):
        model.fit(NOISE, batch_size=50, epochs=15, verbose=0)
    with pytest.raises(ValueError, match="slow whatever the data"):
        calibrate(model, NOISE, time_axis=1)


TIME_MIXERS = {
    "first step": lambda x: ops.repeat(x[:, :1], 8, axis=1) + 0.01 * x,
    "cumulative sum": lambda x: ops.cumsum(x, axis=1),
    "moving average": lambda x: x[:, 3:] + x[:, 2:-1] + x[:, 1:-2] + x[:, :-3],
}


@pytest.mark.parametrize("mixer", TIME_MIXERS)
def test_calibrate_raises_if_any_layer_makes_noise_slow(mixer):
    inputs = keras.Input((8, 2))
    model = keras.Model(inputs, Whitening()(TIME_MIXERS[mixer](inputs)))
    with pytest.raises(ValueError, match="slow whatever the data"):
        calibrate(model, NOISE, time_axis=1)


def test_smoothing_a_slow_signal_and_separate_windows_are_valid():
    clips = make_autoregressive(3200, [0.99, 0.98]).reshape(400, 8, 2).astype("float32")
    inputs = keras.Input((8, 2))
    smoothed = keras.Model(inputs, Whitening()(TIME_MIXERS["moving average"](inputs)))
    assert calibrate(smoothed, clips, time_axis=1).max() < 0.05
    strided = keras.Model(inputs, Whitening()(layers.Conv1D(3, 4, strides=4)(inputs)))
    assert calibrate(strided, NOISE, time_axis=1).min() > 1.5


def test_smoothing_a_difference_of_correlated_channels_is_valid():
    sources = make_autoregressive(3200, [0.99, 0]).reshape(400, 8, 2)
    clips = (sources @ [[1, 0], [10, 10]]).astype("float32")
    inputs = keras.Input((8, 2))
    smoothed = TIME_MIXERS["moving average"](inputs[..., :1] - inputs[..., 1:])
    assert calibrate(keras.Model(inputs, Whitening()(smoothed)), clips, time_axis=1)[0] < 0.05


def test_context_that_is_wider_than_its_clip_is_valid():
    inputs = keras.Input((8, 2)), keras.Input((20,))
    joined = ops.concatenate([inputs[0], layers.RepeatVector(8)(inputs[1][:, :1])], axis=2)
    context = np.random.default_rng(1).normal(size=(400, 20)).astype("float32")
    deltas = calibrate(keras.Model(inputs, Whitening()(joined)), [NOISE, context], time_axis=1)
    np.testing.assert_allclose(deltas, [0, 2, 2], atol=0.2)


@pytest.mark.slow
def test_a_recurrent_head_after_the_features_is_valid():
    inputs = keras.Input((8, 2))
    features = Whitening("zca")(inputs)
    model = keras.Model(inputs, [features, make_dense()(Whitening("zca")(ops.cumsum(features, 1)))])
    model.compile("adam", [SlownessLoss(time_axis=1), "mse"])
    history = model.fit(NOISE, [NOISE, NOISE[..., :1]], batch_size=100, verbose=0).history
    assert np.isfinite(history["loss"]).all()


@pytest.mark.slow
def test_weights_apply_only_to_the_time_steps_of_the_output():
    model = build_model(
        (8, 2), lambda: Whitening("zca"), lambda: layers.AveragePooling1D(2), make_dense, Whitening
    )
    history = model.fit(
        NOISE, NOISE[:, :4], sample_weight=np.ones((400, 4)), batch_size=100, verbose=0
    ).history
    assert history["loss"][0] == pytest.approx(2, abs=0.3)


def test_clip_weights_of_zero_select_clips_in_calibrate():
    weights = (SLOW[:-3] > 0).astype("float32")
    deltas = calibrate(
        build_model((4, 2), Whitening), (TWO_SPEED_CLIPS, weights, weights), time_axis=1
    )
    assert deltas[0] < 0.06


@pytest.mark.parametrize("shifted_count", [160, 640])
def test_the_first_batches_of_ordered_data_do_not_replace_the_mean(shifted_count):
    x = np.random.default_rng(0).normal(size=(6400, 2)).astype("float32")
    x[:shifted_count] += 4
    model = keras.Sequential([keras.Input((2,)), Whitening("zca"), layers.Dense(1)])
    model.compile("adam", "mse")
    model.fit(x, x[:, :1], batch_size=32, shuffle=False, verbose=0)
    assert np.abs(model.layers[0].mean.numpy()).max() < 0.2


def test_context_that_is_constant_in_a_clip_is_valid():
    inputs = keras.Input((8, 2)), keras.Input((1,))
    joined = ops.concatenate([inputs[0], layers.RepeatVector(8)(inputs[1])], axis=2)
    deltas = calibrate(
        keras.Model(inputs, Whitening()(joined)), [NOISE, NOISE[::-1, 0, :1]], time_axis=1
    )
    np.testing.assert_allclose(deltas, [0, 2, 2], atol=0.2)


@pytest.mark.core
@pytest.mark.slow
def test_unshuffled_clips_raise_and_shuffled_ones_give_the_slow_source():
    model = build_model((4, 2), make_dense, Whitening)
    with pytest.raises(ValueError, match=r"not shuffled.*shuffle=True"):
        model.fit(ClipBatches(TWO_SPEED_CLIPS[:5888], 128), epochs=3, verbose=0)
    shuffled = np.random.default_rng(0).permutation(TWO_SPEED_CLIPS[:5888])
    model.fit(ClipBatches(shuffled, 128), epochs=5, verbose=0)
    calibrate(model, TWO_SPEED_CLIPS, time_axis=1)  # Calibration needs no shuffling.
    features = to_numpy(model(TWO_SPEED_CLIPS))[:, 0]
    assert abs(compute_correlations(features, SLOW[:-3, None])[0]) > 0.99


def test_batches_of_one_long_clip_raise():
    clips = TWO_SPEEDS.reshape(-1, 100, 2).astype("float32")[:20]
    model = build_model((100, 2), make_dense, Whitening, learning_rate=0.0)
    model.layers[0].set_weights([np.array([[1], [0.7]]), np.zeros(1)])
    with pytest.raises(ValueError, match="a batch holds only one"):
        model.fit(clips, batch_size=1, verbose=0)


@pytest.mark.slow
def test_padding_with_zero_weights_raises():
    clips, mask, _ = make_padded_clips()
    weights = np.pad(mask[:, 1:], [(0, 0), (0, 1)]).astype("float32")
    model = build_model((10, 2), lambda: layers.Dense(32, "elu"), make_dense, Whitening)
    with pytest.raises(ValueError, match=r"`sample_weight` of 0.*Masking"):
        model.fit(clips, weights, sample_weight=weights, batch_size=50, epochs=5, verbose=0)
    with pytest.raises(ValueError, match="Masking"):
        calibrate(model, (clips, None, weights), time_axis=1)


@pytest.mark.parametrize(("amplitude", "is_valid"), [(2, False), (0.5, False), (0, True)])
def test_whitening_per_step_raises_if_the_clips_share_a_time_course(amplitude, is_valid):
    slow = make_autoregressive(2000, [0.9]).reshape(500, 4)
    locked = NOISE.reshape(-1, 1)[:500] + amplitude * np.array([1, -1, 1, -1])
    trials = np.stack([locked, slow], axis=2).astype("float32")
    model = build_model((4, 2), lambda: layers.TimeDistributed(Whitening()))
    model(trials, training=True)
    if is_valid:
        np.testing.assert_allclose(calibrate(model, trials, time_axis=1), [0, 0.2], atol=0.03)
    else:
        with pytest.raises(ValueError, match=r"once per time step.*after `TimeDistributed`"):
            calibrate(model, trials, time_axis=1)


@pytest.mark.core
def test_encoders_that_are_whitened_separately_raise_an_error_that_says_so():
    ends = [keras.Input((2,)), keras.Input((2,))]
    model = keras.Model(ends, ops.stack([Whitening()(make_dense()(x)) for x in ends], axis=1))
    with pytest.raises(ValueError, match=r"whitened separately.*after stacking"):
        calibrate(model, [TWO_SPEEDS[:-1], TWO_SPEEDS[1:]], time_axis=1)


@pytest.mark.core
def test_outputs_are_centred_after_fit_on_arrays_with_an_offset():
    clips = TWO_SPEED_CLIPS[::4] + 20
    model = build_model((4, 2), lambda: layers.Dense(32, "elu"), make_dense, Whitening)
    model.fit(clips, batch_size=100, epochs=2, verbose=0)
    assert abs(to_numpy(model(clips)).mean()) < 0.2


@pytest.mark.parametrize("seed", range(12))
def test_valid_clips_of_any_size_and_distribution_pass(seed):
    rng = np.random.default_rng(seed)
    length, width, batch_size = (rng.choice(v) for v in ([2, 3, 9], [1, 4, 16], [8, 32, 200]))
    count = batch_size * rng.choice([1, 3, 9])
    rows = make_autoregressive(count * length, rng.uniform(0, 0.999, width), seed)
    clips = rng.permutation((rows ** rng.choice([1, 5])).reshape(count, length, width))
    weights = rng.random(clips.shape[:2]) < rng.uniform(0.3, 1)
    model = keras.Sequential([keras.Input((length, width)), layers.TimeDistributed(Whitening())])
    model.layers[0].layer.total_weight.assign(1.0)
    parts = zip(*(np.split(a, count // batch_size) for a in (clips, weights)), strict=True)
    assert check_model(Probe(model, 1), [Batch(*p) for p in parts], is_training_data=True) is None
