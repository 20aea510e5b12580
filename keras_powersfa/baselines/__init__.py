"""Closed-form Slow Feature Analysis, computed by MDP, to compare gradient training against."""

from keras_powersfa.baselines.conversion import convert_to_keras
from keras_powersfa.baselines.graph import GraphSFA
from keras_powersfa.baselines.hierarchical import HierarchicalSFA
from keras_powersfa.baselines.series import LayerwiseSFA, LinearSFA, QuadraticSFA

__all__ = [
    "GraphSFA",
    "HierarchicalSFA",
    "LayerwiseSFA",
    "LinearSFA",
    "QuadraticSFA",
    "convert_to_keras",
]
