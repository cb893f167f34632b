"""Training across processes: `mpiexec -n 4 python -m mpi4py examples/cluster.py`."""

import numpy as np
from mpi4py import MPI

import fastbp

comm = MPI.COMM_WORLD
X = np.random.default_rng(comm.rank).uniform(-1, 1, (50_000, 3))  # This rank's own rows.
y = np.sin(3 * X).prod(axis=1)

net = fastbp.Network([3, 64, 64, 1], activation="tanh", seed=0)
history = net.fit(
    X, y, epochs=20, batch_size=1024, optimizer=fastbp.Adam(1e-2), comm=comm, checkpoint="run.ckpt"
)
if comm.rank == 0:
    print(f"On {comm.size} ranks, the loss fell to {history.loss[-1]:.5f}.")
    net.save("field.safetensors")
assert history.loss[-1] < 0.01
