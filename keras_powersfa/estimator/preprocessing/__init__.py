"""Closed-form steps before training: outliers, scaling, linear SFA and PCA."""
