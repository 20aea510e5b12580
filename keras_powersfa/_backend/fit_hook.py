"""The package's only access to Keras's call stack.

Keras does not tell a layer that `fit` has ended. But every `fit` reads the layer's `metrics` or
`weights`, and `attach_fit_callback` then adds an ordinary callback to it. If Keras renames a local
variable of `fit`, nothing is added and `test_fit_hook.py` fails.
"""

import inspect
import traceback

import keras

from keras_powersfa._backend.ops import is_tracing


def attach_fit_callback(callback_class: type) -> None:
    """Add `callback_class(x, adapter)` once to the innermost `fit` of this thread, if there is one.

    `x` is the data of that `fit`, which `adapter` splits into batches. The callback's
    `insert_into(callbacks)` returns a new list, since Keras may be iterating over the current one.
    """
    for frame, _ in [] if is_tracing() else traceback.walk_stack(inspect.currentframe()):
        names = frame.f_locals if frame.f_code.co_name == "fit" else {}
        callback_list, iterator = names.get("callbacks"), names.get("epoch_iterator")
        if isinstance(callback_list, keras.callbacks.CallbackList) and iterator is not None:
            if not any(isinstance(other, callback_class) for other in callback_list.callbacks):
                callback = callback_class(names.get("x"), iterator.data_adapter)
                callback.set_model(names["self"])
                callback_list.callbacks = callback.insert_into(callback_list.callbacks)
            return
