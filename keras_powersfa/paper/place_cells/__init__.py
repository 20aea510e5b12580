"""The published version's section 6.2: place and head-direction cells from first-person video."""

from keras_powersfa.paper.place_cells.experiment import run_experiment

__all__ = ["run_experiment"]
