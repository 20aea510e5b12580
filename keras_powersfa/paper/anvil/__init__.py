"""Section 6.2, Figures 3 and 4: the pose of a moving anvil, from images alone."""

from keras_powersfa.paper.anvil.experiment import run_experiment

__all__ = ["run_experiment"]
