"""`MLP` does whatever `nn.Linear` layers do."""

import copy
import gc
import io
import pickle
import sys

import pytest
from hypothesis import given, settings

import fastbp

from .. import blocks, exported
from ..helpers import assert_close
from ..oracle import torch

nn, func = torch.nn, torch.func
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def always_fused(monkeypatch):
    """So that small tests take the path of large batches."""
    monkeypatch.setattr(fastbp.torch._module, "fewest_rows", lambda plan: 1)


def is_fused(A):
    return "FusedPasses" in A.grad_fn.name()


def pair(layers=(6, 16, 3), activation="tanh"):
    """An `MLP`, and `nn.Linear` layers with the same weights."""
    torch.manual_seed(0)
    mlp = fastbp.torch.MLP(layers, activation)
    plain = nn.Sequential(nn.Linear(*layers[:2]), nn.Tanh(), nn.Linear(*layers[1:]))
    for linear, W, b in zip(plain[::2], mlp.weights, mlp.biases, strict=True):
        linear.load_state_dict({"weight": W, "bias": nn.init.normal_(b)})
    return mlp, plain


def slopes(block, X):
    """By X, and by the parameters in an order that does not depend on the kind of block."""
    ordered = sorted(block.parameters(), key=lambda parameter: parameter.shape)
    tensors = [tensor for tensor in (X, *ordered) if tensor.grad is not None]
    return torch.cat([tensor.grad.ravel() for tensor in tensors])


def trained(call):
    def use(block, X):
        call(block, X.requires_grad_()).float().square().sum().backward()
        return slopes(block, X)

    return use


def reloaded(save, load, module):
    save(module, file := io.BytesIO())
    return load(io.BytesIO(file.getvalue()))


def onnx(dynamo):
    def use(block, X):
        onnxruntime = pytest.importorskip("onnxruntime")
        example = (torch.zeros_like(X),)
        if dynamo:
            pytest.importorskip("onnxscript")
            program = torch.onnx.export(block.eval(), example, dynamo=True, verbose=False)
            model = program.model_proto.SerializeToString()
        else:
            torch.onnx.export(block, example, file := io.BytesIO(), dynamo=False)
            model = file.getvalue()
        session = onnxruntime.InferenceSession(model)
        (name,) = (each.name for each in session.get_inputs())
        return torch.tensor(session.run(None, {name: X.numpy()})[0])

    return use


def gradient_by_inputs(block, X):
    return torch.autograd.grad(block(X).sum(), X, create_graph=True)[0]


def checkpointed(block):
    return lambda X: torch.utils.checkpoint.checkpoint(block, X, use_reentrant=False)


def twice(block):
    return lambda X: block(block(X).repeat(1, 2))


def forward_mode(block, X):
    with torch.autograd.forward_ad.dual_level():
        A = block(torch.autograd.forward_ad.make_dual(X, X.cos()))
        return torch.autograd.forward_ad.unpack_dual(A).tangent


def counted(block, X):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        block(X).sum().backward()
    return torch.tensor(counter.get_total_flops())


def pruned(block, X):
    from torch.nn.utils import prune

    place = (block[0], "weight") if isinstance(block, nn.Sequential) else (block.weights, "0")
    prune.l1_unstructured(*place, 0.5)
    optimizer = torch.optim.SGD(block.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        block(X).square().mean().backward()
        optimizer.step()
    return block(X)


def partly_frozen(block, X):
    next(block.parameters()).requires_grad_(False)
    return block(X)


USES = {
    "backward": trained(lambda block, X: block(X)),
    "in place": trained(lambda block, X: block(X.view(2, 4, 6)).relu_()),
    "strided": trained(lambda block, X: block(X.T.contiguous().T[::2]).T),
    "one row": trained(lambda block, X: block(X[0])),
    "no rows": trained(lambda block, X: torch.cat([block(X[:0]), block(X)])),
    "partly frozen": trained(partly_frozen),
    "sparse": lambda block, X: block(X.to_sparse()),
    "inference_mode": torch.inference_mode()(lambda block, X: block(X)),
    "autocast": trained(torch.autocast("cpu")(lambda block, X: block(X.bfloat16()))),
    "bfloat16": lambda block, X: block.bfloat16()(X.bfloat16()).float(),
    "second derivative": trained(gradient_by_inputs),
    "of a block used twice": trained(lambda block, X: gradient_by_inputs(twice(block), X)),
    "checkpoint": trained(lambda block, X: checkpointed(block)(X)),
    "of checkpoints": trained(lambda block, X: gradient_by_inputs(twice(checkpointed(block)), X)),
    "forward mode": forward_mode,
    "vmap": lambda block, X: func.vmap(block)(X),
    "grad": lambda block, X: func.grad(lambda X: block(X).sum())(X),
    "jacrev": lambda block, X: func.vmap(func.jacrev(block))(X),
    "jvp": lambda block, X: func.jvp(block, (X,), (X.cos(),))[1],
    "vectorize": lambda block, X: torch.autograd.functional.jacobian(block, X, vectorize=True),
    "functional_call": lambda block, X: func.functional_call(
        block, {name: 2 * value for name, value in block.named_parameters()}, X
    ),
    "export": lambda block, X: torch.export.export(block, (0 * X,)).module()(X),
    "jit.trace": lambda block, X: reloaded(
        torch.jit.save, torch.jit.load, torch.jit.trace(block.requires_grad_(False), 0 * X)
    )(X),
    "jit.script": lambda block, X: torch.jit.script(block)(X),
    "fx": lambda block, X: torch.fx.symbolic_trace(nn.Sequential(block))(X),
    "onnx under no_grad": torch.no_grad()(onnx(dynamo=False)),
    "flop counter": counted,
    "pruning": pruned,
    "pickle": lambda block, X: pickle.loads(pickle.dumps(block))(X),
}
SLOW_USES = {
    "onnx": onnx(dynamo=True),
    "compile": trained(
        lambda block, X: torch.compile(block, fullgraph=True, backend="aot_eager")(X)
    ),
}


@pytest.mark.parametrize(
    "name", [*USES, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_USES)]
)
def test_it_does_what_linear_layers_do(always_fused, name):
    use, X = (USES | SLOW_USES)[name], torch.linspace(-2, 2, 48).sin().reshape(8, 6)
    got, wanted = (use(block, X.clone()).detach() for block in pair())
    assert got.dtype == wanted.dtype
    assert wanted.any()
    assert_close(got, wanted, 1e-5)


@pytest.mark.parametrize("output", ["identity", "sigmoid", "softmax"])
def test_gradcheck_and_gradgradcheck(always_fused, device, output):
    mlp = fastbp.torch.MLP([3, 4, 3, 2], ["tanh", "gelu"], output).to(device, torch.float64)
    names = [name for name, _ in mlp.named_parameters()]
    X = torch.randn(4, 3, dtype=torch.float64, device=device, requires_grad=True)

    def call(X, *values):
        return func.functional_call(mlp, dict(zip(names, values, strict=True)), X)

    inputs = X, *(parameter.detach().requires_grad_() for parameter in mlp.parameters())
    assert torch.autograd.gradcheck(call, inputs)
    assert torch.autograd.gradgradcheck(call, inputs)
    assert device == "cuda" or is_fused(call(*inputs))


@settings(max_examples=8)
@given(exported.networks())
def test_blocks_on_either_path(always_fused, network):
    mlp = fastbp.torch.MLP(network.layers, network.activation, network.output, dtype=torch.float64)
    if network.loss == "gaussian":  # That loss doubles the width of a last `Scaled`.
        network = fastbp.Network(network.layers, network.activation, dtype="float64", seed=0)
    assert set(dict(mlp.named_parameters())) == set(network.parameters)
    mlp.load_state_dict({k: torch.tensor(v) for k, v in network.parameters.items()}, strict=False)
    X = torch.tensor(blocks.rows(9, 5), dtype=torch.float64)
    dA = blocks.rows(9, mlp(X).shape[1], seed=1)
    wanted = network.to("numpy").backward(X, dA).parameters
    for call in (mlp, func.vmap(mlp)):
        mlp.zero_grad()
        (A := call(X)).backward(torch.tensor(dA, dtype=torch.float64))
        assert_close(A.detach(), network.predict(X), 1e-12)
        for name, parameter in mlp.named_parameters():
            assert abs(parameter.grad.numpy() - wanted[name]).max() < 1e-9


def test_a_large_batch_is_fused_until_a_second_derivative_is_taken():
    (mlp, plain), X = pair((40, 64, 8)), torch.randn(3001, 40)
    assert is_fused(mlp(X))
    assert not is_fused(mlp(X[:4]))
    for _ in range(20):
        got, wanted = (USES["backward"](block, X.clone()) for block in (mlp, plain))
        assert_close(got, wanted, 1e-5)
    gradient_by_inputs(mlp, X.requires_grad_())
    assert not is_fused(mlp(X))


def test_it_trains_inside_a_larger_model_as_linear_layers_do(always_fused, device):
    before, after = nn.Linear(3, 6), nn.Linear(3, 1)
    X, results = torch.randn(50, 3, device=device), []
    for block in pair():
        model = copy.deepcopy(nn.Sequential(before, block, nn.ReLU(inplace=True), after)).to(device)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(5):
            optimizer.zero_grad()
            model(X).square().mean().backward()
            optimizer.step()
        results.append(model(X).detach().cpu())
    assert_close(*results, 1e-4)


def test_safetensors_saves_it_and_a_pickle_of_version_0_1(tmp_path):
    from safetensors.torch import load_model, save_model

    (mlp, _), old = pair(), object.__new__(fastbp.torch.MLP)
    state, flat = copy.deepcopy(mlp).__getstate__(), nn.utils.parameters_to_vector(mlp.parameters())
    del state["_has_higher_order"]
    nn.utils.vector_to_parameters(flat, nn.ModuleDict(state["_modules"]).parameters())
    old.__setstate__(state)
    for each in (mlp, old):
        save_model(each, tmp_path / "mlp")
        load_model(other := fastbp.torch.MLP([6, 16, 3], "tanh"), tmp_path / "mlp")
        assert torch.equal(other(torch.ones(6)), mlp(torch.ones(6)))


def test_the_meta_device_and_reset_parameters():
    layers = [blocks.scaled(3), 8, fastbp.Residual(4), 2]
    with torch.device("meta"):
        late = fastbp.torch.MLP(layers)
        assert late(torch.empty(5000, 3)).shape == (5000, 2)
    torch.manual_seed(0)
    wanted = fastbp.torch.MLP(layers).state_dict()
    torch.manual_seed(0)
    late.to_empty(device="cpu").reset_parameters()
    torch.testing.assert_close(late.state_dict(), wanted, rtol=0, atol=0)


def test_distributed_data_parallel(always_fused, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    X, models = torch.randn(9, 6), []
    try:
        models += map(nn.parallel.DistributedDataParallel, pair())
        for _ in range(2):
            assert_close(*(USES["backward"](model, X.clone()) for model in models), 1e-5)
    finally:
        # A wrapper that outlives the group joins gloo's threads with the GIL held, and can hang.
        models.clear()
        gc.collect()
        torch.distributed.destroy_process_group()


def test_bad_input(always_fused):
    mlp = fastbp.torch.MLP([blocks.scaled(3), 2])
    with pytest.raises(ValueError, match=r"X must have shape \(..., 3\), got \(4, 1\)"):
        mlp(torch.ones(4, 1))
    with pytest.raises(RuntimeError, match="dtype"):
        mlp(torch.ones(4, 3).double())
    A = mlp(torch.ones(4, 3))
    nn.init.zeros_(mlp.weights[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        A.sum().backward()
    mlp.weights[0] = torch.zeros(2, 2)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        mlp(torch.ones(4, 3))
