import pickle

import numpy as np
import pytest
from hypothesis import given, settings

import fastbp

from .. import blocks, exported
from ..helpers import ACTIVATIONS, Case, assert_close, parameters
from ..oracle import torch

nn = torch.nn


def test_conversions_both_ways():
    case = Case((4,) * (len(ACTIVATIONS) + 2), ACTIVATIONS, "cross_entropy")
    network, X = case.reference(), case.data()[0].astype(np.float64)
    module = fastbp.torch.to_module(network)
    assert_close(module(torch.tensor(X)).detach(), network.predict(X), 1e-12)
    back = fastbp.torch.from_module(nn.Sequential(module, nn.Dropout()).eval(), backend="numpy")
    assert repr(back) == repr(network)
    assert np.array_equal(parameters(back), parameters(network))


@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm1d(3),
        nn.LeakyReLU(0.2),
        nn.GELU("tanh"),
        nn.Softmax(0),
        nn.Dropout(),
        nn.Linear(3, 3, bias=False),
        type("Doubled", (nn.Linear,), {})(3, 3),
    ],
    ids=repr,
)
def test_a_layer_that_cannot_be_expressed_is_named(layer):
    with pytest.raises(ValueError, match=f"cannot express layer 1, {type(layer).__name__}"):
        fastbp.torch.from_module(nn.Sequential(nn.Linear(2, 3), layer, nn.Linear(3, 1)))


@settings(max_examples=25)
@given(exported.networks())
def test_blocks_and_parts_of_networks_become_modules(network):
    module = pickle.loads(pickle.dumps(fastbp.torch.to_module(network)))
    X = torch.tensor(blocks.rows(9, 5), dtype=torch.float64, requires_grad=True)
    A = module(X)
    assert_close(A.detach(), network.predict(X.detach()), 1e-12)
    dA = blocks.rows(*A.shape, seed=1)
    A.backward(torch.tensor(dA, dtype=torch.float64))
    wanted = network.backward(X.detach(), dA)
    assert_close(X.grad, wanted.inputs, 1e-10)
    slopes = torch.cat([parameter.grad.ravel() for parameter in module.parameters()])
    assert_close(np.sort(slopes), np.sort(blocks.everything(wanted)), 1e-10)


def test_a_module_has_the_layers_of_pytorch_wherever_there_are_such():
    layers = [blocks.scaled(3), 8, fastbp.Residual(4), fastbp.LayerNorm(), blocks.scaled(2)]
    module = fastbp.torch.to_module(fastbp.Network(layers, "gelu"))
    names = [type(layer).__name__ for layer in module.modules()]
    assert names == [
        "Sequential", "GraphModule", "Linear", "GELU",
        "GraphModule", "LayerNorm", "Linear", "GELU", "Linear",
        "LayerNorm", "Linear", "GraphModule",
    ]  # fmt: skip
    X = torch.randn(2, 4, 3)
    assert_close(torch.jit.script(module)(X).detach(), module(X).detach(), 1e-6)


def test_a_wide_first_layer_becomes_an_ordinary_weight():
    network = fastbp.Network([5000, 4, 1], backend="numpy")
    vector = nn.utils.parameters_to_vector(fastbp.torch.to_module(network).parameters())
    assert np.array_equal(vector[:20_000].detach(), network.weights[0].ravel())


def test_an_ensemble_is_converted_by_its_members():
    with pytest.raises(TypeError, match="got Ensemble: convert each of its members"):
        fastbp.torch.to_module(fastbp.Ensemble(fastbp.Network([2, 1]), 2))


@pytest.mark.parametrize("converted", [False, True])
def test_fourier_keeps_its_phases_under_autocast(converted):
    torch.manual_seed(0)
    layers, X = [fastbp.Fourier(2, scale=30), 8, 1], torch.rand(200, 2)
    network = fastbp.Network(layers, seed=0, backend="numpy")
    module = fastbp.torch.to_module(network) if converted else fastbp.torch.MLP(layers)
    assert len(list(module.parameters())) == len(network.parameters)
    with torch.autocast("cpu"):
        rounded = module(X)
    assert_close(rounded.detach().float(), module(X).detach(), 0.02)
