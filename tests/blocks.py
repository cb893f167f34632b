"""Drawn networks with blocks, and the same in PyTorch's float64, with none of fastbp's formulas."""

import functools
import itertools
from types import SimpleNamespace

import numpy as np
from hypothesis import strategies as st

import fastbp

from .helpers import host
from .oracle import FUNCTIONS, F, tensor, torch

SMOOTH = ("tanh", "sigmoid", "softplus", "silu", "gelu", "sin")
WIDTHS = st.sampled_from([3, 4, 7, 8, 9, 16, 20, 33, 70])


def scaled(width, seed=0):
    """Its numbers are exact in float32."""
    random = np.random.default_rng(seed)
    mean, spread = random.integers(-8, 8, width) / 4, random.integers(2, 9, width) / 4
    return fastbp.Scaled([mean - spread, mean + spread])


@st.composite
def layers(draw, n_in, n_out, most_hidden=3):
    hidden = st.one_of(WIDTHS, WIDTHS.map(fastbp.Residual), st.just(fastbp.LayerNorm()))
    # A row of one or two units is normalised to a constant.
    start = [] if n_in > 2 else [draw(WIDTHS)]
    middle = start + draw(st.lists(hidden, min_size=1, max_size=most_hidden))
    first, last = (draw(st.sampled_from([n, scaled(n)])) for n in (n_in, n_out))
    return [first, *middle, last]


def network(layers, *arguments, **options):
    """With no parameter at a special value, and the same ones in either dtype."""
    net, random = fastbp.Network(layers, *arguments, seed=0, **options), np.random.default_rng(1)
    for name, view in net.parameters.items():
        deviation = view.shape[1] ** -0.5 if view.ndim == 2 else 0.3
        net.parameters[name] = np.float32(random.normal("gain" in name, deviation, view.shape))
    return net


def rows(count, width, seed=0):
    return np.random.default_rng(seed).standard_normal((count, width), np.float32)


def columns(entry):
    """How many of X's a first layer takes."""
    if isinstance(entry, list):
        return sum(map(columns, entry))
    if isinstance(entry, fastbp.Scaled):
        return len(entry.mean)
    return entry if isinstance(entry, int) else getattr(entry, "n_in", 1)


def interpolated(grid, X, table):
    """The encoding of Müller et al. 2022, one level and one corner at a time."""
    levels = []
    if grid.bounds:
        low, high = (tensor(np.array(end)) for end in grid.bounds)
        X = (X - low) / (high - low)
    for cells in grid.resolutions:
        vertices = (cells + 1) ** grid.n_in
        own, table = (
            table[: min(vertices, grid.table_size)],
            table[min(vertices, grid.table_size) :],
        )
        low, total = (X * cells).detach().floor().clamp(max=cells - 1), 0
        for offset in itertools.product([0, 1], repeat=grid.n_in):
            vertex, fraction = low.long() + torch.tensor(offset), X * cells - low
            factors = torch.where(torch.tensor(offset) == 1, fraction, 1 - fraction)
            # The derivatives of PyTorch's `prod` divide by each factor, and so lose digits.
            weight = functools.reduce(torch.mul, factors.T)
            if vertices <= grid.table_size:
                row = (vertex * (cells + 1) ** torch.arange(grid.n_in)).sum(1)
            else:
                terms = vertex * torch.tensor([1, 2654435761, 805459861][: grid.n_in]) % 2**32
                row = functools.reduce(torch.bitwise_xor, terms.T) % grid.table_size
            total = total + weight[:, None] * own[row]
        levels.append(total)
    assert not len(table)
    return torch.cat(levels, 1)


class Derivatives:
    """`[k, i, j, …]` differentiates output k by those columns of X, and only when it is read."""

    def __init__(self, X, A):
        self.X, self.known = X, {(k,): column for k, column in enumerate(A.T)}
        self.sides = A.shape[1], *[X.shape[1]] * 4

    def __getitem__(self, index):
        index = tuple(i % side for i, side in zip(index, self.sides, strict=False))
        if index not in self.known:
            total = (self[index[:-1]] + 0 * self.X.sum(1)).sum()
            (dX,) = torch.autograd.grad(total, self.X, create_graph=True)
            self.known |= {(*index[:-1], i): column for i, column in enumerate(dX.T)}
        return self.known[index]


class BlockOracle:
    def __init__(self, net):
        self.net = net
        self.parameters = {k: tensor(v, requires_grad=True) for k, v in net.parameters.items()}

    @property
    def constants(self):
        named = self.parameters.items()
        return {k.removeprefix("constants."): v for k, v in named if k.startswith("constants.")}

    def by_formula(self, block, X, A=None):
        row = SimpleNamespace(x=X.T, a=None if A is None else A.T, constants=self.constants)
        return torch.stack([0 * X[:, 0] + column for column in block._given(torch, row)], 1)

    def logits(self, X):
        A, p, numbers, names = X, self.parameters, iter(range(99)), iter(self.net.activation)

        def linear(A):
            i = next(numbers)
            return F.linear(A, p[f"weights.{i}"], p[f"biases.{i}"])

        def norm(A, place):
            # By hand, since the third derivatives of PyTorch's own are wrong.
            variance, mean = torch.var_mean(A, dim=1, correction=0, keepdim=True)
            gain, bias = p[f"layers.{place}.gain"], p[f"layers.{place}.bias"]
            return (A - mean) / (variance + 1e-5).sqrt() * gain + bias

        for place, entry in enumerate(entries := self.net.layers):
            if isinstance(entry, list | fastbp.Embedding | fastbp.Fourier | fastbp.HashGrid):
                A = self.encoded(entry, A, "layers.0")
            elif isinstance(entry, fastbp.Formula):
                A = self.by_formula(entry, X, A)
            elif isinstance(entry, fastbp.Scaled):
                mean, spread = tensor(np.array(entry.mean)), tensor(np.array(entry.spread))
                A = linear(A) * spread + mean if place else (A - mean) / spread
            elif isinstance(entry, fastbp.Residual):
                A = A + linear(FUNCTIONS[next(names)](linear(norm(A, place))))
            elif isinstance(entry, fastbp.LayerNorm):
                A = norm(A, place)
            elif place:
                is_output = all(isinstance(e, fastbp.Formula) for e in entries[place + 1 :])
                A = linear(A) if is_output else FUNCTIONS[next(names)](linear(A))
        return A

    def encoded(self, entry, X, name):
        if isinstance(entry, list):
            pieces = enumerate(zip(entry, X.split([columns(e) for e in entry], 1), strict=True))
            return torch.cat([self.encoded(e, x, f"{name}.{i}") for i, (e, x) in pieces], 1)
        if isinstance(entry, fastbp.Embedding):
            return F.embedding(X[:, 0].long(), self.parameters[f"{name}.table"])
        if isinstance(entry, fastbp.Formula):
            return self.by_formula(entry, X)
        if isinstance(entry, fastbp.HashGrid):
            return interpolated(entry, X, self.parameters[f"{name}.table"])
        if isinstance(entry, fastbp.Fourier):
            model = self.net._model
            with model.backend.active():
                B = tensor(model.plan.slots[f"{name}.frequencies"].view(model.theta))
            return torch.cat([f(2 * np.pi * X @ B.T) for f in (torch.sin, torch.cos)], 1)
        if isinstance(entry, fastbp.Scaled):
            return (X - tensor(np.array(entry.mean))) / tensor(np.array(entry.spread))
        return X

    def output(self, X):
        return FUNCTIONS[self.net.output](self.logits(X))

    def standardised(self, values):
        """Outputs or targets as a built-in loss sees them."""
        if not isinstance(last := self.net.layers[-1], fastbp.Scaled):
            return values
        mean, spread = (
            tensor(np.array(each[: values.shape[1]])) for each in (last.mean, last.spread)
        )
        return (values - mean) / spread

    def errors(self, X, y):
        return self.standardised(self.output(X)) - self.standardised(tensor(y))

    def predict(self, X):
        return self.output(tensor(X)).detach().numpy()

    def derivatives(self, X, order):
        """A, and its derivatives by X up to `order`, with the rows along the last axis."""
        found = [self.output(X).T]
        for _ in range(order):
            slopes = [
                torch.autograd.grad((entry + 0 * X.sum(1)).sum(), X, create_graph=True)[0].T
                for entry in found[-1].reshape(-1, len(X))
            ]
            found.append(torch.stack(slopes).reshape(*found[-1].shape[:-1], *X.T.shape))
        return found

    def row_terms(self, function, X, y, order):
        """`order` is the highest of the first two derivatives that `function` reads."""
        a, da, d2a = (*self.derivatives(X, order), None, None)[:3]
        row = SimpleNamespace(x=X.T, y=None if y is None else tensor(y).T, a=a, da=da, d2a=d2a)
        row.laplacian = None if d2a is None else torch.einsum("kiim->km", d2a)
        row.d3a = row.d4a = Derivatives(X, a.T)
        row.constants = self.constants
        return function(torch, row)

    def gradients(self, X, terms, sample_weight=None, l2=0.0):
        """`terms` takes X, as a tensor, to each row's L."""
        X = tensor(X, requires_grad=True)
        s = tensor(np.ones(len(X)) if sample_weight is None else sample_weight)
        first = self.net.layers[0]
        parts = (
            {f".{i}": e for i, e in enumerate(first)} if isinstance(first, list) else {"": first}
        )
        tables = [f"layers.0{i}.table" for i, e in parts.items() if isinstance(e, fastbp.Embedding)]
        penalised = [v for k, v in self.parameters.items() if "weights" in k or k in tables]
        squares = sum(v.square().sum() for v in penalised)
        cost = (s * terms(X)).sum() / s.sum() + l2 / 2 * squares
        dX, *slopes = torch.autograd.grad(
            cost, [X, *self.parameters.values()], materialize_grads=True
        )
        named = {name: slope.numpy() for name, slope in zip(self.parameters, slopes, strict=True)}
        return SimpleNamespace(loss=cost.item(), parameters=named, inputs=dX.numpy())


def everything(owner):
    """Of a network, or of its gradients."""
    return np.concatenate([host(array).ravel() for array in owner.parameters.values()])
