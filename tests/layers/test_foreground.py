import numpy as np
import pytest
from oracles import to_numpy

from keras_powersfa.layers import Foreground


@pytest.mark.core
def test_object_pixels_are_independent_of_the_background():
    background = np.random.default_rng(0).uniform(0, 0.5, (4, 4, 3)).astype("float32")
    frames = np.stack([background + 0.001, background, background])
    frames[1, 0, 0] = frames[2, 3, 3] = [1, 0.8, 0.2]
    layer = Foreground()
    layer.build(frames.shape)
    layer.set_weights([background, np.full_like(background, 0.02), np.zeros(3)])
    expected = np.zeros_like(frames)
    expected[1, 0, 0] = expected[2, 3, 3] = [1, 0.8, 0.2]
    np.testing.assert_allclose(to_numpy(layer(frames)), expected, atol=1e-4)
