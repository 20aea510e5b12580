"""Trains a network on a dataset."""
