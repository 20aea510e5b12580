"""The validated parameters of the estimators, and the hyperparameters that follow from them."""

from dataclasses import dataclass
from typing import NamedTuple

import keras

from keras_powersfa.layers.batch_size import MIN_UNBIASED_ROWS_PER_FEATURE
from keras_powersfa.losses import LogSlownessLoss, PenalizedSlownessLoss

# A batch has to estimate the covariance of all outputs.
_DEFAULT_ROWS_PER_OUTPUT, _MIN_ROWS_PER_OUTPUT = 12, 8
_UNITS_PER_OUTPUT = 3
LONG_EPOCH_STEPS = 100
# A batch consists of whole runs of up to this many rows.
_RUN_LENGTH = 4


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

    def require_rank(self, rank: int) -> None:
        if rank < self.component_count:
            advice = "" if self.network is None else ", or widen the narrowest layer of `network`"
            raise ValueError(
                f"The data yields only {rank} independent features (rank {rank}), but "
                f"n_components={self.component_count}. Lower `n_components`{advice}."
            )


class TrainingConfig(NamedTuple):
    """Hyperparameters: the defaults for one type of input, or a result of `apply_settings`.

    Attributes:
        spare_output_count: The minimum number of outputs beyond the requested ones. Without spare
            outputs, any moderately slow features are a local optimum.
        batch_size: Larger batches bias the loss less, and are cheap for narrow rows.
        learning_rate: About the highest at which training is stable.
        initial_gain: Multiplies the initial weights that read the inputs. A small value keeps
            irrelevant columns out of the features.
        steps_per_epoch: The steps between evaluations. Progress within them keeps training going.
        output_count: Outputs to train, the spare ones included.
    """

    spare_output_count: int
    batch_size: int
    learning_rate: float
    weight_decay: float | None
    initial_gain: float = 1.0
    min_width: int = 64
    loss: type[keras.losses.Loss] = LogSlownessLoss
    steps_per_epoch: int = 32
    output_count: int = 0
    momentum: float = 0.9

    @property
    def whitens_batches(self) -> bool:
        return self.loss is not PenalizedSlownessLoss

    def apply_settings(self, settings: Settings) -> "TrainingConfig":
        """Combine these defaults with the parameters that the user has set."""
        config, count, batch_size = self, settings.candidate_count, settings.batch_size
        output_count = count + max(self.spare_output_count, count // 4)
        if batch_size is None:
            batch_size = max(self.batch_size, _DEFAULT_ROWS_PER_OUTPUT * output_count)
        elif batch_size < MIN_UNBIASED_ROWS_PER_FEATURE * count:
            # In larger batches, whitening fewer spare outputs does as well.
            config = self._replace(loss=PenalizedSlownessLoss, initial_gain=1.0)
        else:
            output_count = min(output_count, max(count, batch_size // _MIN_ROWS_PER_OUTPUT))
        # Smaller batches are noisier, so they take more steps at a lower rate.
        step_count = LONG_EPOCH_STEPS if batch_size < self.batch_size else self.steps_per_epoch
        learning_rate = self.learning_rate * self.steps_per_epoch / step_count
        return config._replace(
            output_count=output_count,
            batch_size=batch_size - batch_size % _RUN_LENGTH,
            learning_rate=settings.learning_rate or learning_rate,
            min_width=max(self.min_width, _UNITS_PER_OUTPUT * output_count),
            steps_per_epoch=step_count,
            momentum=0.95 if step_count == LONG_EPOCH_STEPS else self.momentum,
        )
