"""The scikit-learn base classes, and format migrations."""
