"""PyTorch: eager and compiled, whole and in chunks."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch.nn import functional

from ..workloads import LEARNING_RATE, Workload
from . import Forms, chunk_sizes, named

Tensor: TypeAlias = Any

SUMMED_LOSSES: dict[str, Callable[..., Tensor]] = {
    "squared_error": lambda z, y: 0.5 * functional.mse_loss(z, y, reduction="sum"),
    "logistic": functools.partial(functional.binary_cross_entropy_with_logits, reduction="sum"),
    "cross_entropy": functools.partial(functional.cross_entropy, reduction="sum"),
}
OUTPUTS = {
    "squared_error": lambda z: z,
    "logistic": torch.sigmoid,
    "cross_entropy": lambda z: torch.softmax(z, 1),
}


class Model:
    def __init__(self, workload: Workload, device: str) -> None:
        X, y, weights, biases = workload.problem()
        self.workload, self.activation = workload, getattr(functional, workload.activation)
        self.X, self.y = (torch.as_tensor(array, device=device) for array in (X, y))
        self.parameters = [
            torch.tensor(array, device=device, requires_grad=True) for array in (*weights, *biases)
        ]

    def logits(self, A: Tensor) -> Tensor:
        depth = len(self.parameters) // 2
        for i in range(depth):
            A = self.activation(A) if i else A
            A = functional.linear(A, self.parameters[i], self.parameters[depth + i])
        return A

    def loss(self, X: Tensor, y: Tensor) -> Tensor:
        return SUMMED_LOSSES[self.workload.loss](self.logits(X), y)

    def output(self, X: Tensor) -> Tensor:
        return OUTPUTS[self.workload.loss](self.logits(X))

    def gradients(self, loss: Callable[..., Tensor], chunk: int) -> list[Tensor]:
        if chunk == len(self.X):
            return list(torch.autograd.grad(loss(self.X, self.y) / chunk, self.parameters))
        for parameter in self.parameters:
            parameter.grad = None
        for X, y in zip(self.X.split(chunk), self.y.split(chunk), strict=True):
            (loss(X, y) / len(self.X)).backward()
        return [parameter.grad for parameter in self.parameters]

    def predict(self, output: Callable[..., Tensor], chunk: int) -> Tensor:
        with torch.inference_mode():
            if chunk == len(self.X):
                return output(self.X)
            return torch.cat([output(X) for X in self.X.split(chunk)])

    def epoch(self, optimizer: Any) -> float:
        total = torch.zeros((), device=self.X.device)
        for rows in torch.randperm(len(self.X), device=self.X.device).split(self.workload.batch):
            optimizer.zero_grad()
            loss = self.loss(self.X[rows], self.y[rows])
            (loss / len(rows)).backward()
            optimizer.step()
            total += loss.detach()
        return float(total) / len(self.X)


def forms(workload: Workload, task: str, device: str) -> Forms:
    model = Model(workload, device)
    if task == "epoch":
        optimizer = torch.optim.Adam(model.parameters, LEARNING_RATE, fused=True)
        return {"PyTorch, fused Adam": functools.partial(model.epoch, optimizer)}
    run, eager = (
        (model.predict, model.output) if task == "predict" else (model.gradients, model.loss)
    )
    torch.compiler.reset()
    versions = {"PyTorch": eager, "torch.compile": torch.compile(eager, dynamic=False)}
    return {
        named(name, chunk, workload.rows): functools.partial(run, function, chunk)
        for name, function in versions.items()
        for chunk in chunk_sizes(workload.rows, device)
    }
