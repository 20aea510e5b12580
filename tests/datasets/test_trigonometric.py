import math

import numpy as np
import pytest

from keras_powersfa.datasets.trigonometric import distort, trigonometric_series


def test_the_spectrum_is_standard_normal_up_to_the_degree_and_zero_above():
    n_steps = 10_000  # more than one chunk of rows
    x = trigonometric_series(n_steps, step_size=2 * np.pi / n_steps, noise_std=0)
    spectrum = np.fft.rfft(x, axis=0) * 2 / n_steps
    for coefficients in (spectrum[1:31].real, spectrum[1:31].imag):
        assert coefficients.std() == pytest.approx(1, abs=0.05)
    assert np.abs(np.delete(spectrum, np.s_[1:31], axis=0)).max() < 1e-10


def test_noise_seed_changes_only_the_noise():
    x, clean = trigonometric_series(500), trigonometric_series(500, noise_std=0)
    noise, other_noise = x - clean, trigonometric_series(500, noise_seed=1) - clean
    np.testing.assert_allclose([noise.var(), other_noise.var()], 0.01, rtol=0.03)
    assert abs(np.corrcoef(noise.ravel(), other_noise.ravel())[0, 1]) < 0.02
    np.testing.assert_array_equal(x, trigonometric_series(500))
    assert (trigonometric_series(500, seed=1) - x).std() > 5


def test_distortion_does_not_overflow_on_float32_input():
    expected = [1, math.cos(1), math.cos(math.exp(3))]
    u = distort(np.float32([-100, 0, 3, 100]))
    np.testing.assert_allclose(u[:3], expected)
    assert abs(u[3]) <= 1


@pytest.mark.parametrize("name", ["n_steps", "degree", "dimension", "noise_std"])
def test_a_negative_argument_raises_an_error_with_its_name(name):
    with pytest.raises(ValueError, match=name):
        trigonometric_series(**{name: -1})


def test_without_sines_the_series_is_the_even_part():
    x = trigonometric_series(101, noise_std=0)  # One period, including both ends.
    cosines = trigonometric_series(101, noise_std=0, include_sines=False)
    np.testing.assert_allclose(cosines, (x + x[::-1]) / 2, atol=1e-10)
