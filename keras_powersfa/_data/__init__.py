"""Reads and validates input data, and determines which rows form pairs.

Dependencies run one way: `series` imports `time`, and both import `io`.
"""
