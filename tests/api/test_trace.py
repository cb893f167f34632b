"""What printing a trace shows."""

import numpy as np

import fastbp

BY_HAND = """\
Trace(Z, A and D of 2 rows, for layers of 2 and 1 units)

Z[0] = [[ 1. -1.]
        [ 2. -2.]]
A[0] = [[1. 0.]
        [2. 0.]]
D[0] = [[ 6.  0.]
        [15.  0.]]

Z[1] = [[3.]
        [6.]]
A[1] = [[3.]
        [6.]]
D[1] = [[2.]
        [5.]]"""


def network():
    net = fastbp.Network([1, 2, 1], "relu", backend="numpy")
    net.weights[0][:], net.weights[1][:] = [[1], [-1]], [[3, 4]]
    for bias in net.biases:
        bias[:] = 0
    return net


def test_a_small_trace_prints_its_numbers():
    assert str(network().trace([[1], [2]], [1, 1])) == BY_HAND


def test_without_targets_it_prints_no_deltas():
    printed = str(network().trace([[1], [2]]))
    assert "A[1] = [[3.]" in printed
    assert "D[" not in printed


def test_a_large_trace_prints_one_line():
    printed = str(network().trace(np.ones((1000, 1))))
    assert printed == "Trace(Z and A of 1,000 rows, for layers of 2 and 1 units)"
