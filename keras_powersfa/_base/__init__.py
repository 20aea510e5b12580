"""The scikit-learn base class, serialization and format migrations."""
