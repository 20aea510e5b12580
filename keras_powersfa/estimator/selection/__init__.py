"""Chooses the features of a trained network by validation."""
