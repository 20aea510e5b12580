import numpy as np
import pytest
from oracles import to_numpy
from scipy.stats import norm

from keras_powersfa import PreciseDense


@pytest.mark.core
@pytest.mark.parametrize("training", [False, True])
def test_gelu_is_the_same_in_training_and_in_inference(training):
    x = np.linspace(-8, 8, 101, dtype="float32")[:, None]
    y = PreciseDense(1, "gelu", kernel_initializer="ones")(x, training=training)
    np.testing.assert_allclose(to_numpy(y), x * norm.cdf(x), atol=2e-6)
