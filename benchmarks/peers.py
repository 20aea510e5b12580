"""The tools that `accuracy.py` compares. Each `fit_*` returns a function from rows to features."""

from itertools import pairwise

import numpy as np

BATCH_SIZE = 1024


def fit_power_sfa(problem, seed):
    from keras_powersfa import PowerSFA

    sfa = PowerSFA(problem.n_features, lag=problem.lag, random_state=seed, verbose=False)
    return sfa.fit(problem.runs).transform


def fit_linear_sfa(problem, seed):
    from keras_powersfa.baselines import LinearSFA

    n_features = min(problem.n_features, problem.runs[0].shape[1])
    return LinearSFA(n_features, lag=problem.lag).fit(problem.runs).transform


class _StandardizedPairs:
    """The `earlier` and `later` row of each training pair, as standardised float32 tensors."""

    def __init__(self, problem):
        import torch

        rows = np.concatenate(problem.runs)
        self.mean, self.std = rows.mean(0), rows.std(0)
        self.earlier = torch.cat([self.standardize(run[: -problem.lag]) for run in problem.runs])
        self.later = torch.cat([self.standardize(run[problem.lag :]) for run in problem.runs])

    def standardize(self, x):
        import torch

        return torch.as_tensor((x - self.mean) / self.std, dtype=torch.float32)

    def iter_batches(self, steps):
        """Yield `(earlier, later)` by random indexing: several times as fast as a `DataLoader`."""
        import torch

        for _ in range(steps):
            indices = torch.randint(len(self.earlier), (BATCH_SIZE,))
            yield self.earlier[indices], self.later[indices]


def _get_layer_widths(problem):
    width = max(64, 4 * problem.n_features)
    return [problem.runs[0].shape[1], width, width, width, problem.n_features]


def _make_transform(network, pairs):
    return lambda x: network(pairs.standardize(x)).detach().numpy()


def fit_vampnet(problem, seed, learning_rate=1e-3, steps=2000):
    import torch
    from deeptime.decomposition.deep import VAMPNet

    torch.manual_seed(seed)
    pairs = _StandardizedPairs(problem)
    layers = []
    for input_width, output_width in pairwise(_get_layer_widths(problem)):
        layers += [torch.nn.Linear(input_width, output_width), torch.nn.ELU()]
    network = torch.nn.Sequential(*layers[:-1])
    estimator = VAMPNet(network, learning_rate=learning_rate)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(estimator.optimizer, steps)
    for batch in pairs.iter_batches(steps):
        estimator.partial_fit(batch)
        scheduler.step()
    return _make_transform(network, pairs)


def fit_deep_tica(problem, seed, learning_rate=1e-3, steps=2000):
    import torch
    from mlcolvar.cvs import DeepTICA

    torch.manual_seed(seed)
    pairs = _StandardizedPairs(problem)
    options = {"norm_in": None, "nn": {"activation": "elu"}}
    model = DeepTICA(_get_layer_widths(problem), options=options)
    # Disable logging: the loop below replaces the slower Lightning trainer.
    model.log_dict = lambda *args, **kwargs: None
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    weights = dict.fromkeys(("weights", "weights_lag"), torch.ones(BATCH_SIZE))
    for earlier, later in pairs.iter_batches(steps):
        optimizer.zero_grad()
        model.training_step({"data": earlier, "data_lag": later, **weights}, 0).backward()
        optimizer.step()
        scheduler.step()
    return _make_transform(model.forward_nn, pairs)


def fit_vampnet_as_documented(problem, seed):
    """Train as in deeptime's documentation: a `DataLoader`, two hidden layers and ten epochs."""
    import torch
    from deeptime.decomposition.deep import VAMPNet
    from deeptime.util.data import TimeLaggedDataset
    from torch.nn import ELU, Linear, Sequential

    torch.manual_seed(seed)
    pairs = _StandardizedPairs(problem)
    n_inputs, n_outputs = problem.runs[0].shape[1], problem.n_features
    network = Sequential(Linear(n_inputs, 64), ELU(), Linear(64, 64), ELU(), Linear(64, n_outputs))
    dataset = TimeLaggedDataset(pairs.earlier.numpy(), pairs.later.numpy())
    loader = torch.utils.data.DataLoader(dataset, batch_size=512, shuffle=True)
    VAMPNet(network, learning_rate=1e-3).fit(loader, n_epochs=10)
    return _make_transform(network, pairs)
