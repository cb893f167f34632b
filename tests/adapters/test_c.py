import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings

import fastbp

from .. import blocks, one_row

needs_gcc = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("gcc"), reason="it needs Linux's gcc"
)

STRICT = ["gcc", "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
SANITIZED = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
OPTIMISED = ["-O3", "-march=native"]

DRIVER = """
#include <stdio.h>
#include "model.h"

int main(void)
{
    REAL x[N_IN], out[N_OUT], jacobian[N_OUT * N_IN];
    while (fread(x, sizeof x, 1, stdin)) {
        model(x, out);
        for (int i = 0; i < N_IN; i++) jacobian[i] = x[i];
        model_jacobian(jacobian, jacobian); /* x and out may overlap. */
        fwrite(out, sizeof out, 1, stdout);
        fwrite(jacobian, sizeof jacobian, 1, stdout);
    }
    return 0;
}
"""


def gcc(folder, *arguments):
    result = subprocess.run([*STRICT, *arguments], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def results(model, X, folder, flags=SANITIZED):
    net = model.members[-1] if isinstance(model, fastbp.Ensemble) else model
    n_in, n_out, X = X.shape[1], net._model.plan.n_out, X.astype(net.dtype)
    fastbp.c.export(model, folder / "model.c", jacobian=True)
    (folder / "main.c").write_text(DRIVER)
    sizes = [
        f"-DN_IN={n_in}",
        f"-DN_OUT={n_out}",
        f"-DREAL={'float' if X.itemsize == 4 else 'double'}",
    ]
    gcc(folder, *flags, *sizes, "main.c", "model.c", "-lm", "-o", "main")
    # The search for leaks needs ptrace, which containers often forbid.
    environment = {"ASAN_OPTIONS": "detect_leaks=0"}
    written = subprocess.check_output([folder / "main"], input=X.tobytes(), env=environment)
    rows = np.frombuffer(written, net.dtype).reshape(len(X), -1)
    return rows[:, :n_out], rows[:, n_out:].reshape(-1, n_out, n_in)


@needs_gcc
@pytest.mark.parametrize(
    "flags", [SANITIZED, pytest.param(OPTIMISED, marks=pytest.mark.slow)], ids=["sanitized", "O3"]
)
@settings(max_examples=20)
@given(net=one_row.networks())
def test_against_pytorch(tmp_path, flags, net):
    X = one_row.rows_for(net)
    one_row.check(results(net, X, tmp_path, flags), one_row.by_pytorch(net, X), net.dtype)


@needs_gcc
@settings(max_examples=15)
@given(one_row.unusual_networks())
def test_parts_and_unknown_blocks(tmp_path, net):
    X = blocks.rows(4, 5)
    one_row.check(results(net, X, tmp_path), (net.predict(X), net.jacobian(X)), net.dtype)


@needs_gcc
@pytest.mark.parametrize("make", one_row.ENSEMBLES)
def test_an_ensemble_gives_its_mean(tmp_path, make):
    ensemble, X = make()
    one_row.check(results(ensemble, X, tmp_path), one_row.of_ensemble(ensemble, X), "float32")


@needs_gcc
@pytest.mark.parametrize("hidden", [[], [8]])
def test_what_predict_refuses_gives_nan(tmp_path, hidden):
    for result in results(*one_row.refused_rows(hidden), tmp_path):
        assert np.isnan(result).all()


@needs_gcc
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_weights_keep_every_bit(tmp_path, dtype):
    info, random = np.finfo(dtype), np.random.default_rng(0)
    W = np.array([info.max, -info.tiny, info.smallest_subnormal, 1e20, *random.random(50)], dtype)
    net = fastbp.Network.from_arrays([W[:, None]], [0 * W], dtype=dtype)
    with np.printoptions(legacy="1.13"):
        assert np.array_equal(results(net, np.ones((1, 1)), tmp_path)[0][0], W)


@needs_gcc
def test_it_keeps_no_state_calls_only_math_and_states_its_stack(tmp_path):
    net = blocks.network([9, 300, fastbp.Residual(200), 20], "tanh")
    fastbp.c.export(net, tmp_path / "model.c", jacobian=True)
    gcc(tmp_path, "-O2", "-fstack-usage", "-fno-stack-protector", "-c", "model.c")
    symbols = subprocess.check_output(["nm", tmp_path / "model.o"], text=True)
    assert set(re.findall(r" (\w) ", symbols)) == {"T", "U", "r"}
    assert set(re.findall(r" U (\w+)", symbols)) <= {"tanhf", "sqrtf", "memset"}
    stated = re.findall(r"(\d+) bytes of stack", (tmp_path / "model.h").read_text())
    used = re.findall(r"\t(\d+)\t", (tmp_path / "model.su").read_text())
    assert np.allclose(np.array(stated, int), np.array(used, int), rtol=0.1)


@needs_gcc
def test_users_names_stay_text(tmp_path):
    frame = pytest.importorskip("pandas").DataFrame
    X = frame(blocks.rows(9, 5), columns=["*/ #error", "/*", "a\\\nb", "??/", "température"])
    last = fastbp.Formula(lambda xp, row: [row.a[0] * row.constants["nu"]], name="*/ (")
    layers = [fastbp.Scaled(X), 4, 1, last]
    net = fastbp.Network(layers, one_row.ODD_CONSTANTS, constants={"nu": 2}, backend="numpy")
    net.fit(X, X["/*"], epochs=1)
    fastbp.c.export(net, tmp_path / 'a "é" ??).b.c', name="out")
    gcc(tmp_path, "-c", 'a "é" ??).b.c')
    assert r"temp\u00e9rature" in (tmp_path / 'a "é" ??).b.h').read_text()


@needs_gcc
def test_every_name_of_math_h_is_refused(tmp_path):
    command, source = ["gcc", "-std=c99", "-E", "-P", "-dD", "-"], "#include <math.h>"
    text = subprocess.check_output(command, input=source, text=True)
    names = re.findall(r"(?m)(?:^#define |\bextern [a-z ]+ )([A-Za-z]\w*)", text)
    names = set(names) - {"name"}  # One of glibc's macros declares a function of its argument.
    assert len(names) > 150
    for name in names:
        with pytest.raises(ValueError, match="has taken"):
            fastbp.c.export(fastbp.Network([1, 1]), tmp_path / "model.c", name=name)


@pytest.mark.parametrize("name", ["", "2d", "a b", "a\n", "é", "_a", "int", "class", "main", None])
def test_a_bad_name(tmp_path, name):
    with pytest.raises(ValueError, match="name must"):
        fastbp.c.export(fastbp.Network([1, 1]), tmp_path / "model.c", name=name)
    assert not list(tmp_path.iterdir())


def test_other_refusals(tmp_path):
    net = fastbp.Network([1, 1])
    with pytest.raises(ValueError, match="path must end in"):
        fastbp.c.export(net, tmp_path / "model.h")
    with pytest.raises(TypeError, match="a Network or an Ensemble"):
        fastbp.c.export(net.weights, tmp_path / "model.c")
    net.weights[0][:] = np.nan
    with pytest.raises(ValueError, match="must be finite"):
        fastbp.c.export(net, tmp_path / "model.c")
    assert not list(tmp_path.iterdir())


def test_the_jacobian_is_written_only_if_asked_for(tmp_path):
    fastbp.c.export(fastbp.Network([2, 1], dtype="float64"), tmp_path / "m.c", name="drag")
    declared = re.findall(r"^void.*", (tmp_path / "m.h").read_text(), re.MULTILINE)
    assert declared == ["void drag(const double *x, double *out);"]
