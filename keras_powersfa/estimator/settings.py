"""The validated parameters of the estimators."""

from dataclasses import dataclass

import keras


@dataclass(frozen=True)
class Settings:
    """The estimator's parameters, and the seed drawn from `random_state`.

    Attributes:
        component_count: `n_components`.
        candidate_count: How many slow features to train. It exceeds `component_count` if
            `distinct=True` selects from them.
    """

    component_count: int
    candidate_count: int
    network: keras.Model | None
    batch_size: int | None
    learning_rate: float | None
    max_epochs: int
    verbose: bool
    seed: int
    # The parameters that only `PowerSFA` has.
    split_count: int | None = None
    validation_fraction: float | None = None
    distinct: bool = False
    is_linear_only: bool = False


def require_rank(rank: int, settings: Settings) -> None:
    if rank < settings.component_count:
        advice = "" if settings.network is None else ", or widen the narrowest layer of `network`"
        raise ValueError(
            f"The data yields only {rank} independent features (rank {rank}), but "
            f"n_components={settings.component_count}. Lower `n_components`{advice}."
        )
