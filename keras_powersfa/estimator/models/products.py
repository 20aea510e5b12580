"""Products of slow features, which are slow too: Δ(yᵢ yⱼ) is about Δᵢ + Δⱼ.

They give harmonics in closed form, which gradient descent finds last or never.
"""

import keras
import numpy as np
from keras import layers

from keras_powersfa._closed_form.moments import Chunks
from keras_powersfa.estimator.models.blocks import concatenate_units, project_units

_PRODUCTS_PER_FEATURE = 2


def build_product_model(features: np.ndarray, deltas: np.ndarray, chunks: Chunks) -> keras.Model:
    """Return the model that appends the slowest products of `features` to its inputs.

    Args:
        features: The weights of white features on the inputs, one per row.
        deltas: Their Δ-values.
        chunks: The training inputs. Factors are clipped to their range, so none extrapolates.
    """
    first, second = np.triu_indices(len(features))
    count = _PRODUCTS_PER_FEATURE * len(features)
    order = np.argsort(deltas[first] + deltas[second], kind="stable")[:count]
    extremes = np.array([(y.min(axis=1), y.max(axis=1)) for y in (features @ x.T for x in chunks)])
    low, high = extremes.min(axis=(0, 1)), extremes.max(axis=(0, 1))
    centers, radii = (high + low) / 2, np.where(high > low, (high - low) / 2, 1)
    inputs = keras.Input(features.shape[1:], dtype="float32")
    scaled = features / radii[:, None]
    clipped = project_units("range", inputs, scaled, -centers / radii, activation="hard_tanh")
    factors = [
        project_units(name, clipped, np.diag(radii)[indices], centers[indices])
        for name, indices in (("first_factor", first[order]), ("second_factor", second[order]))
    ]
    products = layers.Multiply(dtype="float32")(factors)
    return keras.Model(inputs, concatenate_units([inputs, products]))
