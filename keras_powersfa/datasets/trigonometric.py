"""The synthetic series of the paper's section 6.1: random trigonometric polynomials."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from keras_powersfa._data.validation import validate_integer, validate_real

_ROWS_PER_CHUNK = 8192


def trigonometric_series(
    n_steps: int = 5000,
    *,
    degree: int = 30,
    dimension: int = 100,
    step_size: float = 2 * np.pi / 100,
    noise_std: float = 0.1,
    seed: int = 0,
    noise_seed: int = 0,
    include_sines: bool = True,
) -> NDArray[np.float64]:
    """Generates x(t) = ε(t) + Σₙ αₙ cos(nt) + βₙ sin(nt), for n from 1 to `degree`.

    The coefficients are standard normal. The defaults are those of the paper's Figure 1, whose
    noise N(0, 0.01) is interpreted as a variance of 0.01.

    Args:
        n_steps: The length of the series.
        degree: The highest frequency.
        dimension: The number of columns, each with independent coefficients.
        step_size: The increment of t per row.
        noise_std: The standard deviation of the white noise ε.
        seed: The seed of the coefficients.
        noise_seed: The seed of the noise only: another value gives the same signal with new noise.
        include_sines: False sets every βₙ to 0, as in the published version of the paper.

    Returns:
        A float64 array of shape (n_steps, dimension).

    Raises:
        ValueError: If a size is not positive, or `noise_std` is negative.

    Example:
        >>> trigonometric_series(200, dimension=10).shape
        (200, 10)
    """
    for name, size in {"n_steps": n_steps, "degree": degree, "dimension": dimension}.items():
        validate_integer(name, size)
    validate_real("noise_std", noise_std, "[0, inf)")
    alpha, beta = np.random.default_rng([0, seed]).standard_normal((2, degree, dimension))
    beta *= include_sines
    noise_rng = np.random.default_rng([1, seed, noise_seed])
    series = noise_rng.normal(0, noise_std, (n_steps, dimension))
    frequencies = step_size * np.arange(1, degree + 1)
    for start in range(0, n_steps, _ROWS_PER_CHUNK):
        stop = min(start + _ROWS_PER_CHUNK, n_steps)
        phases = np.outer(np.arange(start, stop), frequencies)
        series[start:stop] += np.cos(phases) @ alpha + np.sin(phases) @ beta
    return series


def distort(x: ArrayLike) -> NDArray[np.float64]:
    """Returns the paper's distortion cos(eˣ), which no linear map can invert.

    It is computed in float64: at degree 300, x reaches 80 and eˣ approaches the float32 maximum.

    Example:
        >>> distort([-50, np.log(np.pi)])
        array([ 1., -1.])
    """
    return np.cos(np.exp(np.asarray(x, dtype=np.float64)))
