"""`GraphPowerSFA` with its defaults against `SpectralEmbedding` and SpectralNet.

Usage: python benchmarks/graphs.py small|fashion|scale|sparse [--seeds 3] [--directory DIRECTORY]

DIRECTORY contains the Fashion-MNIST files, as Debian's `dataset-fashion-mnist` installs them.
"""

import argparse
import contextlib
import gzip
import io
import multiprocessing
import resource
import time
import tracemalloc
import warnings
from functools import partial

import numpy as np
from scipy import linalg, sparse
from scipy.sparse import csgraph
from sklearn import datasets
from sklearn.decomposition import PCA
from sklearn.manifold import SpectralEmbedding
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor, kneighbors_graph
from timing import print_header, print_row

NEIGHBOR_COUNT = 10
TIMEOUT_SECONDS = 600


def fit_power_sfa(x, component_count, seed, **options):
    from keras_powersfa import GraphPowerSFA

    model = GraphPowerSFA(component_count, random_state=seed, verbose=False, **options)
    return model.fit(x).transform


def fit_spectral_embedding(x, component_count, seed, solver=None):
    """Fit `SpectralEmbedding`, and extend it to new rows by nearest-neighbour regression."""
    x = x.reshape(len(x), -1)
    # `n_neighbors` includes the row itself.
    model = SpectralEmbedding(
        component_count, n_neighbors=NEIGHBOR_COUNT + 1, eigen_solver=solver, random_state=seed
    )
    embedding = model.fit_transform(x)
    regression = KNeighborsRegressor(NEIGHBOR_COUNT).fit(x, embedding / embedding.std(axis=0))
    return lambda rows: regression.predict(rows.reshape(len(rows), -1))


def fit_spectral_net(x, component_count, seed):
    import torch
    from spectralnet import SpectralNet

    def convert_to_tensor(rows):
        return torch.as_tensor(rows.reshape(len(rows), -1) / np.float32(255))

    def compute_embedding(rows):
        model.predict(convert_to_tensor(rows))
        return model.embeddings_

    torch.manual_seed(seed)
    # The outputs include the constant eigenvector, which the PCA removes.
    output_count = component_count + 1
    model = SpectralNet(output_count, spectral_hiddens=[1024, 1024, 512, output_count])
    with contextlib.redirect_stdout(io.StringIO()):
        model.fit(convert_to_tensor(x))
    pca = PCA(component_count, whiten=True).fit(compute_embedding(x))
    return lambda rows: pca.transform(compute_embedding(rows))


# Each function takes `(x, component_count, seed)` and returns a function from rows to features.
TOOLS = {
    "GraphPowerSFA": fit_power_sfa,
    "GraphPowerSFA, equal weights": partial(fit_power_sfa, normalize_degrees=False),
    "SpectralEmbedding": fit_spectral_embedding,
    "SpectralEmbedding, multigrid": partial(fit_spectral_embedding, solver="amg"),
    "SpectralNet": fit_spectral_net,
}


def build_laplacian(x):
    adjacency = kneighbors_graph(x.reshape(len(x), -1).astype("float32"), NEIGHBOR_COUNT)
    return csgraph.laplacian((adjacency + adjacency.T) / 2)


def compute_delta_sum(features, laplacian):
    """Return the summed Δ of `features`, whitened with each node weighted by its degree."""
    degrees = laplacian.diagonal()
    covariance = np.cov(features.T, aweights=degrees, bias=True)
    step_covariance = 2 * features.T @ (laplacian @ features) / degrees.sum()
    return linalg.eigvalsh(step_covariance, covariance).sum()


def compare_tools(name, x, y, component_count, seed, tools):
    """Fit each tool on three quarters of the rows, and print its scores on the rest."""
    train, test = np.split(np.random.default_rng(seed).permutation(len(x)), [len(x) * 3 // 4])
    train_laplacian, test_laplacian = build_laplacian(x[train]), build_laplacian(x[test])
    degrees = sparse.diags_array(train_laplacian.diagonal())
    eigenvalues, _ = sparse.linalg.eigsh(train_laplacian, component_count + 1, degrees, sigma=-1e-4)
    exact_delta_sum = 2 * eigenvalues.sum()
    for tool in tools:
        start = time.perf_counter()
        transform = TOOLS[tool](x[train], component_count, seed)
        fit_seconds = time.perf_counter() - start
        train_features, test_features = transform(x[train]), transform(x[test])
        readout = KNeighborsRegressor() if y.dtype.kind == "f" else KNeighborsClassifier()
        score = readout.fit(train_features, y[train]).score(test_features, y[test])
        delta_ratio = compute_delta_sum(train_features, train_laplacian) / exact_delta_sum
        test_delta_sum = compute_delta_sum(test_features, test_laplacian)
        print_row(name, seed, tool, f"{score:.4f}", delta_ratio, test_delta_sum, fit_seconds)


def load_fashion_mnist(directory):
    def read_idx_file(name, offset):
        with gzip.open(f"{directory}/train-{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), "uint8", offset=offset)

    return read_idx_file("images-idx3", 16).reshape(-1, 28, 28), read_idx_file("labels-idx1", 8)


def report_time_and_memory(name, tool, directory):
    """Fit one tool on a large data set. Run it in a new process: `ru_maxrss` never decreases."""
    warnings.simplefilter("ignore")
    is_fashion = name == "Fashion-MNIST"
    if is_fashion:
        x, _ = load_fashion_mnist(directory)
    else:
        x, _ = datasets.make_swiss_roll(10**6, random_state=0)
    start = time.perf_counter()
    transform = TOOLS[tool](x, 9 if is_fashion else 2, 0)
    fit_end = time.perf_counter()
    transform(x[:10_000])
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print_row(name, tool, fit_end - start, time.perf_counter() - fit_end, f"{peak_megabytes:.0f}")


def run_scale_benchmark(directory):
    print_header("data", "tool", "`fit`, s", "`transform` of 10,000 rows, s", "peak resident MB")
    for name in ("Fashion-MNIST", "a million points"):
        for tool in ("GraphPowerSFA", "SpectralEmbedding, multigrid"):
            process = multiprocessing.get_context("spawn").Process(
                target=report_time_and_memory, args=(name, tool, directory)
            )
            process.start()
            process.join(TIMEOUT_SECONDS)
            if process.is_alive():
                process.kill()
                print_row(name, tool, f"over {TIMEOUT_SECONDS}", "", "")


def run_sparse_benchmark():
    """Compare each step on sparse rows with scikit-learn's neighbour search."""
    from keras_powersfa import GraphPowerSFA

    x = sparse.random_array(
        (3000, 30_000), density=0.002, format="csr", random_state=np.random.default_rng(0)
    )
    model = GraphPowerSFA(max_epochs=1, verbose=False).fit(x[:500])  # Compiles the training step.
    steps = {
        "`kneighbors_graph`": partial(kneighbors_graph, x, NEIGHBOR_COUNT),
        "`fit` with one epoch": partial(model.fit, x),
        "`transform`": partial(model.transform, x),
    }
    print_header("3,000 × 30,000, sparse", "CPU seconds", "peak MB allocated")
    for name, run_step in steps.items():
        tracemalloc.start()
        start = time.process_time()
        run_step()
        print_row(name, time.process_time() - start, tracemalloc.get_traced_memory()[1] / 1e6)
        tracemalloc.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["small", "fashion", "scale", "sparse"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--directory", default="/usr/share/datasets/fashion-mnist")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.benchmark == "scale":
        run_scale_benchmark(options.directory)
        return
    if options.benchmark == "sparse":
        run_sparse_benchmark()
        return
    print_header("data", "seed", "tool", "test score", "Δ ÷ exact", "Δ on test graph", "seconds")
    tools = ["GraphPowerSFA", "GraphPowerSFA, equal weights", "SpectralEmbedding"]
    if options.benchmark == "fashion":
        x, y = (array[:10_667] for array in load_fashion_mnist(options.directory))
        compare_tools("Fashion-MNIST", x, y, 9, 0, [*tools, "SpectralNet"])
        return
    for seed in range(options.seeds):
        x, y = datasets.load_digits(return_X_y=True)
        compare_tools("digits", x, y, 9, seed, tools)
        x, y = datasets.make_moons(2000, noise=0.1, random_state=seed)
        compare_tools("moons", x, y, 2, seed, tools)
        x, y = datasets.make_swiss_roll(3000, noise=0.05, random_state=seed)
        compare_tools("roll", x, y, 2, seed, tools)


if __name__ == "__main__":
    main()
