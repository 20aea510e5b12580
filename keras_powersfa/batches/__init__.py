"""Samplers, whose targets list the pairs of neighbouring rows in each batch."""

from keras_powersfa.batches.graph import GraphBatches, class_graph
from keras_powersfa.batches.series import SeriesBatches

__all__ = ["GraphBatches", "SeriesBatches", "class_graph"]
