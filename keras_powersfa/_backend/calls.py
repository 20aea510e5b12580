"""Reports the calls of `Whitening` layers, at any depth of nesting, to losses and calibration."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from keras_powersfa._backend import Tensor, private

_recorder = threading.local()


class OutputTag(NamedTuple):
    """What a loss cannot tell from the outputs: the collapse penalty and the layer's mode."""

    penalty: Tensor
    is_training: bool
    is_trainable: bool


def get_output_tag(outputs: Tensor) -> OutputTag | None:
    """Return the tag of `outputs`, or `None` if no `Whitening` layer produced them."""
    return private.get_tensor_attribute(outputs, "_powersfa_tag")


def report_call(layer: Any, inputs: Tensor, outputs: Tensor, mask: Tensor, tag: Any) -> None:
    """Store an `OutputTag` or `None` on `outputs`, and record the call for `capture_calls`."""
    private.set_tensor_attribute(outputs, "_powersfa_tag", tag)
    if hasattr(_recorder, "calls"):
        tensors = [inputs, outputs] if mask is None else [inputs, outputs, mask]
        _recorder.calls.setdefault(layer, []).append(tensors)


@contextmanager
def capture_calls(other_layers: Sequence[Any]) -> Iterator[dict[Any, list[list[Tensor]]]]:
    """Collect the tensors of each call of `Whitening` or `other_layers` in this thread."""

    def call_and_record(layer: Any, inputs: Tensor, **kwargs: Any) -> Tensor:
        outputs = type(layer).call(layer, inputs, **kwargs)
        report_call(layer, inputs, outputs, None, None)
        return outputs

    # `TimeDistributed` bypasses `__call__`, so `call` itself has to be replaced.
    for layer in other_layers:
        vars(layer)["call"] = partial(call_and_record, layer)
    _recorder.calls = {}
    try:
        yield _recorder.calls
    finally:
        del _recorder.calls
        for layer in other_layers:
            del vars(layer)["call"]
