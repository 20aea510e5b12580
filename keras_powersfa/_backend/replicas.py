"""Collective operations across replicas and processes, with each backend's own API."""

import pickle
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_powersfa._backend import BACKEND, Tensor, jax, tf, torch
from keras_powersfa._backend.ops import attach_gradient


class ProcessGroup(NamedTuple):
    """The current process's index, and the number of processes that share each training step."""

    rank: int
    size: int


def get_process_group() -> ProcessGroup:
    if BACKEND == "jax" and keras.distribution.distribution() is not None:
        distribution = keras.distribution.distribution()
        return ProcessGroup(distribution.data_shard_id, distribution.num_data_shards)
    if BACKEND == "torch" and torch.distributed.is_available():  # noqa: SIM102
        if torch.distributed.is_initialized():
            if isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel):
                raise NotImplementedError(
                    "`ModelParallel` on torch is not supported: the whitening cannot tell which "
                    "processes hold different rows. Use `DataParallel`."
                )
            return ProcessGroup(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return ProcessGroup(rank=0, size=1)


def get_data_shard_count() -> int:
    """Return the number of processes across which Keras shards the batches of a `PyDataset`."""
    distribution = keras.distribution.distribution()
    return distribution.num_data_shards if getattr(distribution, "auto_shard_dataset", 0) else 1


def get_replica_count() -> int:
    """Return the number of replicas that split a batch; 1 on JAX, which traces the global batch."""
    if BACKEND == "tensorflow":
        context = tf.distribute.get_replica_context()
        return 1 if context is None else context.num_replicas_in_sync
    return get_process_group().size if BACKEND == "torch" else 1


def sum_over_replicas(x: Tensor) -> Tensor:
    """Return the differentiable sum of `x` over all replicas."""
    if get_replica_count() == 1:
        return x
    if BACKEND == "tensorflow":
        return tf.distribute.get_replica_context().all_reduce("SUM", x)
    total = ops.stop_gradient(x).clone(memory_format=torch.contiguous_format)
    torch.distributed.all_reduce(total)
    return attach_gradient(x, total, lambda upstream, _: sum_over_replicas(upstream))


def count_rows(rows: Tensor, mask: Tensor, dtype: Any) -> Tensor:
    """Return the number of `rows` on all replicas; with a `mask`, of the unmasked ones."""
    count = ops.shape(rows)[0] if mask is None else ops.sum(ops.cast(mask, "int32"))
    return sum_over_replicas(ops.cast(count, dtype))


def gather_from_processes(value: Any) -> list[Any]:
    """Return every process's `value`, ordered by rank. All processes must call this."""
    process_count = get_process_group().size
    if process_count == 1:
        return [value]
    if BACKEND == "torch":
        values = [None] * process_count
        torch.distributed.all_gather_object(values, value)
        return values
    from jax.experimental.multihost_utils import process_allgather

    # Send bytes, because JAX would round float64 to float32.
    message = np.frombuffer(pickle.dumps(value), np.uint8)
    max_length = int(process_allgather(jax.numpy.array(len(message))).max())
    padded = np.pad(message, (0, max_length - len(message)))
    return [pickle.loads(row.tobytes()) for row in process_allgather(padded)]
