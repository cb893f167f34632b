"""PyTorch: eager and compiled, whole and in chunks."""

import contextlib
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


class TorchNetwork:
    def __init__(self, workload: Workload, device: str) -> None:
        X, y, weights, biases = workload.problem()
        self.workload, self.activation = workload, getattr(functional, workload.activation)
        self.X, self.y = (torch.as_tensor(array, device=device) for array in (X, y))
        torch.set_float32_matmul_precision("high" if workload.precision == "tf32" else "highest")
        self.precision: Callable[[], Any] = contextlib.nullcontext
        if workload.precision == "bf16":
            self.precision = functools.partial(
                torch.autocast, device, torch.bfloat16, cache_enabled=False
            )
        self.parameters = [
            torch.tensor(array, device=device, requires_grad=True) for array in (*weights, *biases)
        ]

    def logits(self, A: Tensor) -> Tensor:
        depth = len(self.parameters) // 2
        with self.precision():
            for i in range(depth):
                A = self.activation(A) if i else A
                if i and self.workload.dropout:
                    A = functional.dropout(A, self.workload.dropout)
                A = functional.linear(A, self.parameters[i], self.parameters[depth + i])
        return A.float() if self.workload.precision == "bf16" else A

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

    def step(self, optimizer: Any, rows: Tensor) -> Tensor:
        optimizer.zero_grad()
        # On a CPU `X[rows]` goes element by element, and `index_select` copies whole rows.
        loss = self.loss(self.X.index_select(0, rows), self.y.index_select(0, rows))
        (loss / len(rows)).backward()
        optimizer.step()
        return loss.detach()

    def epoch(self, step: Callable[[Tensor], Tensor]) -> float:
        total = torch.zeros((), device=self.X.device)
        for rows in torch.randperm(len(self.X), device=self.X.device).split(self.workload.batch):
            total += step(rows)
        return float(total) / len(self.X)


def graphed(function: Callable[..., Any]) -> Callable[..., Any]:
    """As a CUDA graph, captured on the first call."""
    graph, inputs, results = torch.cuda.CUDAGraph(), list[Tensor](), list[Any]()

    def replay(*arguments: Tensor) -> Any:
        if not results:
            inputs.extend(argument.clone() for argument in arguments)
            function(*inputs)
            with torch.cuda.graph(graph):
                results.append(function(*inputs))
        for own, argument in zip(inputs, arguments, strict=True):
            own.copy_(argument)
        graph.replay()
        return results[0]

    return replay


def awaited(function: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: (function(), torch.cuda.synchronize())[0]


def epochs(workload: Workload, device: str) -> Forms:
    def form(wrap: Callable[[Any], Any]) -> Callable[[], float]:
        model, on_gpu = TorchNetwork(workload, device), device == "cuda"
        optimizer = torch.optim.Adam(model.parameters, LEARNING_RATE, fused=True, capturable=on_gpu)
        return functools.partial(model.epoch, wrap(functools.partial(model.step, optimizer)))

    graphs = {"PyTorch, CUDA graph": form(graphed)} if device == "cuda" else {}
    return {"PyTorch, fused Adam": form(lambda step: step)} | graphs


def forms(workload: Workload, task: str, device: str) -> Forms:
    if task == "epoch":
        return epochs(workload, device)
    model = TorchNetwork(workload, device)
    run, eager = (
        (model.predict, model.output) if task == "predict" else (model.gradients, model.loss)
    )
    torch.compiler.reset()
    versions = {"PyTorch": eager, "torch.compile": torch.compile(eager, dynamic=False)}
    calls: Forms = {
        named(name, chunk, workload.rows): functools.partial(run, function, chunk)
        for name, function in versions.items()
        for chunk in chunk_sizes(workload.rows, device)
    }
    if device == "cuda":
        calls |= {f"{name}, CUDA graph": graphed(call) for name, call in calls.items()}
        return {name: awaited(call) for name, call in calls.items()}
    return calls
