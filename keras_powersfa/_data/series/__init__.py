"""Recordings, their pairs and their windows."""
