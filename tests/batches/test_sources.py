"""Named inputs, additional targets and augmentation."""

import multiprocessing

import keras
import numpy as np
import pandas as pd
import pytest
from oracles import build_linear_model, compute_whiteness_error, make_slow_mixture, to_numpy
from scipy import sparse

from keras_powersfa import (
    GraphBatches,
    SeriesBatches,
    SlownessLoss,
    Whitening,
    calibrate,
    class_graph,
)

X, SOURCES = make_slow_mixture()
ROW_INDICES = np.arange(len(X))


@pytest.mark.core
@pytest.mark.parametrize("on_graph", [False, True])
@pytest.mark.slow
def test_model_with_two_inputs_and_a_classifier_trains(on_graph):
    keras.utils.set_random_seed(0)
    inputs = {"b": keras.Input((4,)), "a": keras.Input((2,))}
    joined = keras.layers.Concatenate()([*inputs.values()])
    slow, logits = Whitening()(keras.layers.Dense(1)(joined)), keras.layers.Dense(2)(joined)
    model = keras.Model(inputs, (slow, logits))
    classification_loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.05), (SlownessLoss(), classification_loss))
    x, labels = {"a": X[:, :2], "b": X[:, 2:]}, (SOURCES[:, 0] > 0).astype(int)
    path_graph = sparse.eye_array(len(X), k=1) + sparse.eye_array(len(X), k=-1)
    options = {"targets": labels, "steps": 150, "seed": 0}
    batches = GraphBatches(x, path_graph, **options) if on_graph else SeriesBatches(x, **options)
    model.fit(batches, verbose=0)
    assert calibrate(model, batches)[0] < 0.05
    slow, logits = model.predict(x, 4096, verbose=0)
    assert compute_whiteness_error(slow) < 1e-4
    assert np.mean(logits.argmax(axis=1) == labels) > 0.95


def test_inputs_and_targets_come_from_the_same_rows_of_each_recording():
    def split_recordings(values):
        return np.split(values, [1000])

    inputs = {"index": split_recordings(ROW_INDICES), "x": split_recordings(X)}
    x, (_, row_indices, rows) = SeriesBatches(
        inputs, targets=(split_recordings(ROW_INDICES), split_recordings(X))
    )[0]
    np.testing.assert_array_equal(x["index"][:, 0], row_indices)
    np.testing.assert_array_equal(x["x"], X[row_indices])
    np.testing.assert_array_equal(rows, X[row_indices])


def test_index_of_any_input_provides_the_timestamps():
    timestamps = pd.date_range("2020", periods=3100, freq="s").delete(slice(50, 150))
    table = pd.DataFrame(X, timestamps)
    assert SeriesBatches({"a": X, "b": table}).pairs.pair_count == len(X) - 2
    with pytest.raises(ValueError, match="'a' and 'b' have different indexes"):
        SeriesBatches({"a": table, "b": table[::-1]})


@pytest.mark.parametrize(
    ("x", "targets", "message"),
    [({"a": X, "b": X[1:]}, None, "input 'b' needs one entry"), (X, X[1:], "`targets` needs")],
)
def test_length_mismatch_error_names_the_argument(x, targets, message):
    with pytest.raises(ValueError, match=message):
        SeriesBatches(x, targets=targets)


def add_noise(rows):
    return rows + np.random.default_rng().normal(size=rows.shape)


def test_augmentation_follows_the_transform_and_stays_out_of_calibration():
    batches = SeriesBatches(X, transform=lambda x: 0 * x + 3, augment=lambda x: x**2)
    assert (batches[0][0] == 9).all()
    model = build_linear_model(6, 2)
    expected = calibrate(model, SeriesBatches(X))
    np.testing.assert_array_equal(calibrate(model, SeriesBatches(X, augment=add_noise)), expected)


def draw_number(rows, rng):
    return rng.random()


worker_batches = None


def draw_batch(index):
    return worker_batches[index][0]


@pytest.mark.core
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_augmentation_in_workers_differs_between_batches_and_epochs(monkeypatch):
    batches = SeriesBatches(X, augment=draw_number, use_multiprocessing=True)
    monkeypatch.setitem(globals(), "worker_batches", batches)

    def draw_in_new_worker(indices):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.map(draw_batch, indices)

    first_epoch = draw_in_new_worker([0, 1])
    assert draw_in_new_worker([1]) == first_epoch[1:]
    batches.on_epoch_end()
    numbers = np.array([*first_epoch, *draw_in_new_worker([0, 1])])
    assert len(np.unique(numbers)) == numbers.size
    assert batches[0][0] == numbers[2]  # The main process draws the same.


@pytest.mark.parametrize(
    "augment",
    [lambda x, generator, /: generator.random(), lambda x, scale=1, *, rng=None: rng.random()],
)
def test_generator_of_augment_depends_only_on_seed_epoch_and_index(augment):
    first, same, other = (SeriesBatches(X, augment=augment, seed=seed) for seed in (1, 1, 2))
    assert first[1][0] == same[1][0] == first[1][0]
    same.on_epoch_end()
    assert len({first[0][0], first[1][0], same[1][0], other[1][0]}) == 4


@pytest.mark.parametrize(
    "augment", [np.abs, lambda x, power=1: abs(x) ** power, keras.layers.ReLU()]
)
def test_augment_without_a_generator_works_only_in_the_main_process(augment):
    batches = SeriesBatches(X, augment=augment)
    assert to_numpy(batches[0][0]).min() >= 0
    with pytest.raises(ValueError, match=r"augment\(batch, rng\)"):
        SeriesBatches(X, augment=augment, use_multiprocessing=True)
    batches.use_multiprocessing = True
    with pytest.raises(ValueError, match="use_multiprocessing=True"):
        batches.on_epoch_begin()


class RescaledBatches(SeriesBatches):
    def __getitem__(self, index):
        rows, target = super().__getitem__(index)
        return rows / 255, target


@pytest.mark.parametrize(
    "batches",
    [
        RescaledBatches(X),
        SeriesBatches(X, transform=add_noise),
        SeriesBatches(X, transform=lambda x: x - x.mean(0)),
    ],
    ids=["subclass", "random", "per batch"],
)
def test_calibrate_rejects_inputs_that_differ_from_training(batches):
    model = build_linear_model(6, 2)
    weights = model.get_weights()
    with pytest.raises(ValueError, match="`augment=`"):
        calibrate(model, batches)
    np.testing.assert_equal(model.get_weights(), weights)


@pytest.mark.core
def test_tensors_are_accepted_as_arrays():
    def make_tensor(values):
        result = keras.ops.convert_to_tensor(np.asarray(values, "float32"))
        return result.requires_grad_() if keras.backend.backend() == "torch" else result

    times, labels = np.r_[0:50, 60:110], np.arange(100) // 25
    options = {
        "times": times,
        "groups": labels // 2,
        "sample_weight": 1 + labels,
        "targets": labels,
    }
    expected = SeriesBatches(X[:100], seed=0, **options)[0]
    actual = SeriesBatches(
        make_tensor(X[:100]), seed=0, **{k: make_tensor(v) for k, v in options.items()}
    )[0]
    np.testing.assert_equal(actual, expected)
    graph = class_graph(make_tensor(labels)).toarray()
    with pytest.warns(UserWarning, match="4 disconnected"):
        np.testing.assert_allclose(
            GraphBatches(X[:100], make_tensor(graph)).adjacency.toarray(), graph
        )

    from keras_powersfa import plots

    assert plots.plot_features(
        make_tensor(X[:100]), times=make_tensor(times), deltas=make_tensor(X[0])
    ).lines
    assert plots.plot_embedding(make_tensor(X[:100, :2]), make_tensor(labels)).collections
    assert plots.plot_spectrum(make_tensor([0.1, 0.2])).lines
