"""MNIST to 98.5%, by the same recipe in fastbp and in PyTorch."""

import argparse
import statistics
import time
from itertools import pairwise
from pathlib import Path

import numpy as np

import fastbp
from fastbp_kernels.aliases import AnyArray, Array

from .environment import blas_note
from .harness import new_process
from .report import markdown_header, markdown_row

LAYERS, EPOCHS, BATCH = (784, 384, 256, 10), 14, 256
RATE, DROPOUT, SMOOTHING, DECAY, VALIDATION = 3e-3, 0.15, 0.1, 0.995, 0.02
TEST_ROWS = 10_000


def with_fastbp(X: Array, y: Array, X_test: Array, seed: int) -> AnyArray:
    network = fastbp.Network(LAYERS, "relu", fastbp.CrossEntropy(SMOOTHING), seed=seed)
    network.fit(
        X,
        y,
        epochs=EPOCHS,
        batch_size=BATCH,
        optimizer=fastbp.AdamW(fastbp.schedules.Cosine(RATE, EPOCHS)),
        dropout=DROPOUT,
        average=DECAY,
        validation=VALIDATION,
        metric="accuracy",
        progress_bar=False,
    )
    return network.predict(X_test)


def with_pytorch(X: Array, y: Array, X_test: Array, seed: int) -> Array:
    import torch
    from torch import nn
    from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

    torch.manual_seed(seed)
    *hidden, last = (nn.Linear(n_in, n_out) for n_in, n_out in pairwise(LAYERS))
    steps = (step for layer in hidden for step in (layer, nn.ReLU(), nn.Dropout(DROPOUT)))
    model = nn.Sequential(*steps, last)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(DECAY)).eval()
    rows, labels = torch.from_numpy(X), torch.from_numpy(y)
    held_out, kept = torch.randperm(len(X)).tensor_split([round(VALIDATION * len(X))])
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(
        optimizer, EPOCHS * len(kept.split(BATCH))
    )
    loss, accuracies = nn.CrossEntropyLoss(label_smoothing=SMOOTHING), []
    for _ in range(EPOCHS):
        for batch in kept[torch.randperm(len(kept))].split(BATCH):
            optimizer.zero_grad()
            loss(model(rows[batch]), labels[batch]).backward()
            optimizer.step()
            schedule.step()
            average.update_parameters(model)
        with torch.no_grad():
            is_right = average(rows[held_out]).argmax(1) == labels[held_out]
            accuracies.append(is_right.float().mean().item())
    with torch.no_grad():
        return np.asarray(average(torch.from_numpy(X_test)))


LIBRARIES = {"fastbp": with_fastbp, "PyTorch": with_pytorch}


def run(library: str, path: Path, seed: int) -> tuple[float, float]:
    """The test accuracy and the seconds. A short run first does the imports and any compiling."""
    with np.load(path) as stored:
        X, y = stored["X"] / np.float32(255), stored["y"].astype(np.int64)
    train, test = LIBRARIES[library], slice(-TEST_ROWS, None)
    train(X[:1000], y[:1000], X[test], seed)
    start = time.perf_counter()
    scores = train(X[:-TEST_ROWS], y[:-TEST_ROWS], X[test], seed)
    return float(np.mean(scores.argmax(axis=1) == y[test])), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mnist", description=__doc__)
    parser.add_argument("data", type=Path, help="an .npz file of MNIST's X and y, test rows last")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print(blas_note(), end="\n\n")
    print(markdown_header("library", "test accuracy, by seed", "median seconds"))
    for library in LIBRARIES:
        with new_process() as process:
            runs = [process.submit(run, library, options.data, s) for s in range(options.seeds)]
            accuracies, seconds = zip(*(each.result() for each in runs), strict=True)
        by_seed = ", ".join(f"{accuracy:.2%}" for accuracy in accuracies)
        print(markdown_row(library, by_seed, f"{statistics.median(seconds):.1f}"), flush=True)


if __name__ == "__main__":
    main()
