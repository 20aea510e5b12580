"""Infrastructure shared by the experiments: trial storage, the training loop, and reports."""
