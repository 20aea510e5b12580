import numpy as np
import pytest
from matplotlib import pyplot as plt
from matplotlib.figure import Figure

from keras_powersfa import plots

FEATURES = np.random.default_rng(0).normal(size=(40, 3)) * [1, 2, 3] + [0, 50, -9]


@pytest.fixture
def ax():
    return Figure().add_subplot()


def test_traces_keep_their_shape_and_do_not_overlap(ax):
    times = np.datetime64("2020-01-01") + np.arange(40)
    assert plots.plot_features(FEATURES, times=times, deltas=[0.1, 0.2, 0.3], ax=ax) is ax
    traces = np.column_stack([line.get_ydata() for line in ax.lines])
    np.testing.assert_allclose(np.diff(traces, axis=0), np.diff(FEATURES, axis=0))
    assert np.all(traces.min(axis=0)[:-1] > traces.max(axis=0)[1:])
    assert "Δ = 0.2" in ax.get_yticklabels()[1].get_text()


def test_a_constant_1d_series_is_plotted_on_a_new_figure():
    plt.switch_backend("agg")
    ax = plots.plot_features([2, 2, 2])
    plt.close(ax.figure)
    assert len(ax.lines) == 1 and np.ptp(ax.get_ylim()) > 0


def test_spectrum_shows_each_model_and_the_baseline(ax):
    plots.plot_spectrum({"a": [0.1, 0.2], "b": [0.3]}, baseline=[0.5, 0.6], ax=ax)
    assert {line.get_label(): line.get_xydata().tolist() for line in ax.lines} == {
        "a": [[1, 0.1], [2, 0.2]],
        "b": [[1, 0.3]],
        "Linear SFA": [[1, 0.5], [2, 0.6]],
    }


def test_covariance_is_drawn_unclipped(ax):
    image = plots.plot_covariance(FEATURES, ax=ax).images[0]
    centred = FEATURES - FEATURES.mean(axis=0)
    np.testing.assert_allclose(image.get_array(), centred.T @ centred / 40)
    assert image.get_clim()[1] == pytest.approx(FEATURES.var(axis=0).max())


@pytest.mark.parametrize(("column_count", "projection"), [(2, None), (3, "3d")])
def test_embedding_colours_each_point(column_count, projection):
    ax = Figure().add_subplot(projection=projection)
    plots.plot_embedding(FEATURES[:, :column_count], np.arange(40), label="Angle", ax=ax)
    np.testing.assert_allclose(ax.collections[0].get_offsets(), FEATURES[:, :2])
    np.testing.assert_array_equal(ax.collections[0].get_array(), np.arange(40))
    assert ax.figure.axes[1].get_ylabel() == "Angle"


@pytest.mark.parametrize(("last_value", "expected_scale"), [(0.5, "log"), (0.0, "linear")])
def test_history_uses_a_log_axis_only_for_positive_values(ax, last_value, expected_scale):
    plots.plot_history({"loss": [2, 1], "val_loss": [3, last_value]}, ax=ax)
    assert ax.get_yscale() == expected_scale
    assert ax.lines[1].get_xydata().tolist() == [[1, 3], [2, last_value]]


def test_history_from_json_may_hold_null_values(ax):
    plots.plot_history({"loss": [2, None, 1]}, ax=ax)
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), [2, np.nan, 1])


@pytest.mark.parametrize(
    ("plot", "features", "options", "message"),
    [
        (plots.plot_features, [FEATURES, FEATURES], {}, "list of recordings"),
        (plots.plot_features, FEATURES, {"deltas": [1]}, "3 values, one per feature"),
        (plots.plot_features, FEATURES, {"times": [1]}, "40 values, one per row"),
        (plots.plot_covariance, [], {}, "rows, features"),
        (plots.plot_embedding, np.ones((5, 4)), {}, "2 or 3 columns"),
        (plots.plot_embedding, FEATURES, {}, "projection"),
    ],
)
def test_mismatched_shapes_raise_a_descriptive_error(ax, plot, features, options, message):
    with pytest.raises(ValueError, match=message):
        plot(features, ax=ax, **options)
