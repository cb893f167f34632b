"""NVIDIA's compilers accept the kernels, and give what the launcher relies on."""

import dataclasses
import re

import pytest

import fastbp
from benchmarks.workloads import NARROW
from fastbp_kernels.cuda import routing
from fastbp_kernels.cuda.codegen import compiler, elementwise, kernels
from fastbp_kernels.cuda.codegen import updates as update_kernels
from fastbp_kernels.cuda.codegen.triton_source import NAME
from fastbp_kernels.formulas import updates
from fastbp_kernels.formulas.tracing import ROW_REDUCTIONS, expression_of
from fastbp_kernels.graph.heads import Observed
from fastbp_kernels.graph.nodes import Apply

from .. import machine_code
from ..emulator.machine import SHARED_KIB
from ..helpers import ACTIVATIONS, HEADS, Case

pytestmark = pytest.mark.cuda_offline
pytest.importorskip("triton")

STAGES = [stage for stage in vars(updates).values() if isinstance(stage, updates.Stage)]


def target(capability, driver=13):
    return compiler.GpuTarget(capability, SHARED_KIB[capability] << 10, driver)


def check_machine_code(kernel, capability):
    """Returns its tensor-core instructions, each with the type that it multiplies."""
    compiled = compiler.translate(kernel, capability)
    (entry,) = re.findall(rf"\.entry {NAME}\((.*?)\)", compiled.asm["ptx"], re.DOTALL)
    # Each of ours is a pointer or a 64-bit integer, and two more pointers follow.
    assert re.findall(r"\.param \.(\w+)", entry) == ["u64"] * (len(kernel.signature) + 2)
    assert re.search(rf"\.reqntid {32 * kernel.warps}\b", compiled.asm["ptx"])
    assert not re.search(r"\b(atom|red)\.", compiled.asm["ptx"])
    metadata = compiled.metadata
    assert metadata.num_ctas == 1
    assert metadata.global_scratch_size == metadata.profile_scratch_size == 0

    listing = machine_code.disassemble(compiler.build(kernel, target(capability)).cubin)
    assert machine_code.unwritten_reads(listing) == []
    return set(re.findall(r"\b(HG?MMA)\.\S*?(BF16|TF32)", listing))


def check_fit(job, precision, capability=90):
    """It is fused, on the tensor cores that the precision asks for."""
    tuning = routing.fit(job, precision, target(capability))
    products = check_machine_code(kernels.generate(job, tuning), capability)
    assert {kind for _, kind in products} == {"TF32" if precision == "tf32" else "BF16"}
    return tuning, {instruction for instruction, _ in products}


def gradient(network, inputs=False, **changes):
    plan = dataclasses.replace(network._model.plan, **changes)
    y_width = 1 if plan.loss.takes_labels else plan.n_out
    return kernels.gradient_job(plan, Observed(y_width), inputs)


@pytest.mark.parametrize("workload", NARROW, ids=lambda workload: workload.name)
@pytest.mark.parametrize("precision", ["full", "bf16"])
@pytest.mark.parametrize("task", ["gradients", "predict"])
def test_the_narrow_workloads_are_fused_on_sm_90(workload, precision, task):
    network = workload.network("numpy")
    job = gradient(network) if task == "gradients" else kernels.FusedJob(network._model.plan)
    tuning, instructions = check_fit(job, precision)
    assert tuning == routing.tunings(job, precision)[0]
    assert ("HGMMA" in instructions) == (64 in workload.layers)


@pytest.mark.parametrize("workload", NARROW, ids=lambda workload: workload.name)
@pytest.mark.slow
def test_they_stay_fused_with_dropout_gelu_and_input_gradients(workload):
    network = dataclasses.replace(workload, activation="gelu").network("numpy")
    check_fit(gradient(network, inputs=True, dropout=(0.2,) * len(workload.layers[2:])), "full")


@pytest.mark.parametrize("capability", routing.ARCHITECTURES)
@pytest.mark.parametrize("precision", ["full", "tf32"])
def test_every_architecture_that_takes_the_fused_route(capability, precision):
    check_fit(gradient(NARROW[1].network("numpy")), precision, capability)


@pytest.mark.parametrize("capability", [89, 90, 120])
@pytest.mark.parametrize("driver", [12, 13])
def test_the_driver_can_load_what_the_assembler_makes(capability, driver):
    """And it is not version 12.8 where there may be a `wgmma`."""
    (kernel,) = update_kernels.generate((), (), True)
    cubin = compiler.build(kernel, target(capability, driver)).cubin
    major, minor = machine_code.cuda_version(cubin)
    assert major <= driver
    assert capability < 90 or (major, minor) > (12, 8)


def test_a_card_with_little_shared_memory_falls_back_on_its_ordinary_cores():
    job = gradient(NARROW[2].network("numpy"))
    tuning = routing.fit(job, "full", target(89)._replace(shared_limit=52 << 10))
    assert check_machine_code(kernels.generate(job, tuning), 89) == set()


@pytest.mark.parametrize("precision", ["full", "bf16"])
def test_the_hardwares_tanh_serves_only_below_full_precision(precision):
    job = kernels.FusedJob(NARROW[1].network("numpy")._model.plan)
    kernel = kernels.generate(job, routing.tunings(job, precision)[0])
    listing = machine_code.disassemble(compiler.build(kernel, target(90)).cubin)
    assert ("MUFU.TANH" in listing) == (precision != "full")


@pytest.mark.slow
def test_blocks_and_derivatives_are_fused_on_sm_90():
    poisson = fastbp.RowLoss(lambda xp, row: (row.laplacian[0] - row.y[0]) ** 2)
    check_fit(gradient(fastbp.Network([2, 32, 32, 1], "tanh", poisson, backend="numpy")), "full")
    network = fastbp.Network([8, 32, fastbp.Residual(32), 4], loss="gaussian", backend="numpy")
    check_fit(kernels.gradient_job(network._model.plan, Observed(2, masked=True)), "full")


def test_exact_phases_fit_beside_rounded_products():
    check_fit(gradient(fastbp.Network([fastbp.Fourier(2, 16), 32, 2], backend="numpy")), "bf16")


def test_the_scan_notices_a_descriptor_that_nothing_has_written():
    lines = ["UMOV UR8, 0x1", "UMOV UR9, 0x2", "UMOV UR11, 0x3", "STS [R1], RZ"]
    lines.append("HGMMA.64x32x16.F32.BF16 R24, gdesc[UR8], RZ, !UPT")
    listing = "\n".join(f"/*{16 * i:04x}*/  {line} ;" for i, line in enumerate(lines))
    assert machine_code.unwritten_reads(listing) == lines[3:]


@pytest.mark.parametrize(
    ("capability", "summing"), [*((each, True) for each in routing.ARCHITECTURES), (90, False)]
)
@pytest.mark.parametrize(
    "stages", [(), (updates.PENALTY, updates.ADAM), (updates.CLIP, updates.DECAY, updates.MOMENTUM)]
)
def test_the_update_kernels(capability, summing, stages):
    for kernel in update_kernels.generate(stages, (1,) * len(stages), summing):
        assert check_machine_code(kernel, capability) == set()


def test_an_ensembles_kernels():
    job, stages = gradient(NARROW[1].network("numpy")), (updates.CLIP, updates.ADAM)
    kernel = kernels.generate(job, routing.tunings(job, "full")[0])
    assert check_machine_code(kernel.along_members(kernels.member_strides(job, 10)), 90) == {
        ("HMMA", "BF16")
    }
    for kernel in update_kernels.generate(stages, (1, 1), True):
        stacked = kernel.along_members(update_kernels.member_strides(stages, 2))
        assert check_machine_code(stacked, 90) == set()


def formula_jobs():
    """Between them they have every activation and every loss, and dropout."""
    for loss, output in dict(HEADS).items():
        hidden = ACTIVATIONS if loss == "squared_error" else ["relu"]
        network = Case((3,) * (len(hidden) + 2), hidden, loss, output).network("numpy")
        yield pytest.param(gradient(network, inputs=True, dropout=(0.1,)), id=str(loss))


@pytest.mark.parametrize("job", list(formula_jobs()))
def test_every_formula_compiles_in_triton(job):
    assert check_machine_code(kernels.generate(job, kernels.Tuning("bf16", 16, 2)), 90)


@pytest.mark.parametrize("element", ["float", "double"])
def test_every_formula_compiles_in_nvrtc(element):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    nodes = [node for each in formula_jobs() for node in each.values[0].graph.nodes]
    expressions = {node.expression for node in nodes if isinstance(node, Apply)}
    expressions |= {
        expression_of(stage.formula, len(stage.reads + stage.coefficients)) for stage in STAGES
    }
    functions = [f"typedef {element} T;"]
    for number, expression in enumerate(expressions):
        known = tuple(
            i
            for i, instruction in enumerate(expression.instructions)
            if instruction.op in {"input", *ROW_REDUCTIONS}
        )
        inputs, outputs, body = elementwise.source(
            expression, known, tuple(set(expression.outputs))
        )
        arguments = f"{inputs.replace('T ', 'const T& ')}, {outputs.replace('T ', 'T& ')}"
        functions.append(f"__device__ void formula{number}({arguments}) {{\n{body}\n}}")
    _, program = nvrtc.nvrtcCreateProgram("\n".join(functions).encode(), b"formulas.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=sm_80"])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
