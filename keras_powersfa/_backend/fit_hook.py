"""The package's only access to Keras's call stack.

Keras does not tell a layer that `fit` has ended. But every `fit` reads the layer's `metrics` or
`weights`, and `attach_fit_callback` then adds an ordinary callback to it. If Keras renames a local
variable of `fit`, nothing is added and `test_fit_hook.py` fails.
"""

import inspect
import traceback
from typing import Any, NamedTuple

import keras

from keras_powersfa._backend.ops import is_tracing


class RunningFit(NamedTuple):
    """The local variables of `Model.fit`: its data is `x`, which `adapter` splits into batches."""

    model: keras.Model
    callback_list: keras.callbacks.CallbackList
    x: Any
    adapter: Any


class FitCallback(keras.callbacks.Callback):
    """`attach_fit_callback` instantiates each subclass, so layers need not import them."""

    def __init__(self, fit: RunningFit) -> None:
        super().__init__()
        self.fit = fit
        self.set_model(fit.model)


def find_running_fit() -> RunningFit | None:
    """Return the innermost `fit` of this thread that has created its callbacks."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        names = frame.f_locals if frame.f_code.co_name == "fit" else {}
        callbacks, iterator = names.get("callbacks"), names.get("epoch_iterator")
        if isinstance(callbacks, keras.callbacks.CallbackList) and iterator is not None:
            return RunningFit(names["self"], callbacks, names.get("x"), iterator.data_adapter)
    return None


def attach_fit_callback() -> None:
    """Append each `FitCallback` to the callbacks of the running `fit`, once."""
    if is_tracing() or (fit := find_running_fit()) is None:
        return
    callbacks = fit.callback_list.callbacks
    if not any(isinstance(callback, FitCallback) for callback in callbacks):
        # Assign a new list, because Keras may be iterating over the current one.
        fit.callback_list.callbacks = callbacks + [cls(fit) for cls in FitCallback.__subclasses__()]
