"""SOAP in float64, as Algorithms 3 and 4 of Vyas et al. (2024) have it.

The first moment is kept unrotated, where fastbp keeps it rotated. The start is the manual's: the
bases are the identity, are refreshed sooner at first, and are found from a ridged Gram matrix.
"""

import numpy as np


class PlainSoap:
    def __init__(self):
        self.matrices = {}

    def step(self, theta, gradient, optimizer, rate):
        """Both are dicts by the names of `Network.parameters`. `gradient` has those that learn."""
        groups = {}
        for name in gradient:
            kind, _, layer = name.partition(".")
            groups.setdefault(layer if kind in ("weights", "biases") else name, []).append(name)
        for key, names in groups.items():
            parts = [np.reshape(gradient[n], (len(np.atleast_1d(gradient[n])), -1)) for n in names]
            G, is_dense = np.hstack(parts), key.isdecimal()
            rotates = [is_dense and side <= 1024 for side in parts[0].shape]
            state = self.matrices.setdefault(key, OneMatrix(G.shape, rotates))
            steps = np.hsplit(state.direction(G, optimizer), [parts[0].shape[1]])
            for name, step in zip(names, steps, strict=False):
                if name.startswith("weights") or name.endswith(".table"):
                    theta[name] *= 1 - rate * optimizer.weight_decay
                theta[name] -= rate * step.reshape(theta[name].shape)


class OneMatrix:
    def __init__(self, shape, rotates):
        self.M, self.V, self.t = np.zeros(shape), np.zeros(shape), 0
        self.bases = {axis: np.eye(n) for axis, n in enumerate(shape) if rotates[axis]}
        self.grams = {axis: 0 * Q for axis, Q in self.bases.items()}

    def rotated(self, A, back=False):
        for axis, Q in self.bases.items():
            Q = Q.T if back else Q
            A = A @ Q if axis else Q.T @ A
        return A

    def direction(self, G, optimizer):
        is_early = self.t < optimizer.refresh and self.t in 2 ** np.arange(30)
        for axis in self.bases if is_early or self.t % optimizer.refresh == 0 else ():
            self.refresh(axis)

        beta1, beta2 = optimizer.beta1, optimizer.beta2
        self.t += 1
        self.M = beta1 * self.M + (1 - beta1) * G
        self.V = beta2 * self.V + (1 - beta2) * self.rotated(G) ** 2
        root = np.sqrt(self.V / (1 - beta2**self.t))
        N = self.rotated(self.M) / (1 - beta1**self.t) / (root + optimizer.epsilon)
        N = self.rotated(N, back=True)

        for axis, gram in self.grams.items():
            gram += (1 - beta2) * ((G.T @ G if axis else G @ G.T) - gram)
        return N

    def refresh(self, axis):
        P, Q = self.grams[axis], self.bases[axis]
        if P.any():
            P = P + 1e-6 * np.trace(P) * np.eye(len(P))
            order = np.argsort(-np.diag(Q.T @ P @ Q), kind="stable")
            self.bases[axis], self.V = np.linalg.qr(P @ Q[:, order]).Q, self.V.take(order, axis)
