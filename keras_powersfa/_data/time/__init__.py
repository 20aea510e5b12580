"""Parses timestamps and splits rows into segments."""
