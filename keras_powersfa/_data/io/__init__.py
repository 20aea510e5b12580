"""Converts input containers to arrays."""
