"""Ctrl-C may come at any moment, and training then carries on as if it had not."""

import contextvars
import itertools
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import fastbp
from fastbp._training.threads import for_each

from ..helpers import Case, parameters

CASE = Case((3, 4, 1), rows=30)
X, Y = CASE.data()


def is_interrupted(call, moment):
    """Raise KeyboardInterrupt at that one of the places where Python would look for it."""
    moments = itertools.count()

    def look(frame, event, argument):
        if event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(look)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("optimizer", [fastbp.BFGS(), fastbp.LBFGS(), fastbp.Adam(0.1)], ids=repr)
def test_at_every_moment_of_an_epoch(optimizer):
    def fit(network, epochs):
        network.fit(X, Y, epochs=epochs, optimizer=optimizer)

    def trained():
        fit(start := CASE.network("numpy", "float64"), 2)
        fit(unbroken := start.to("numpy"), 3)
        for moment in range(10**5):
            network = start.to("numpy")
            if not is_interrupted(lambda network=network: fit(network, 1), moment):
                break
            fit(network, 5 - network._model.progress.epochs)
            assert np.array_equal(parameters(network), parameters(unbroken)), moment
        return moment

    # Ctrl-C within `np.errstate` leaves its setting, which is a variable of the context.
    assert contextvars.copy_context().run(trained) > 100


def test_no_thread_works_on_once_the_call_has_ended():
    def work(item, abandoned):
        if threading.current_thread() is not threading.main_thread():
            abandoned.wait(0.01)
        finished.append(has_ended)

    for moment in range(60):
        finished, has_ended = [], False
        is_interrupted(lambda: for_each(work, range(4), threads=2), moment)
        has_ended = True
        for thread in threading.enumerate():
            if thread.name == "fastbp-members" and thread.is_alive():
                thread.join(0.1)
        assert not any(finished), moment


FIRST_CALL = """
import signal, sys, fastbp
pressed = []
def press(event, arguments):
    if event == "import" and arguments[0] == sys.argv[1] and not pressed:
        pressed.append(True)
        signal.raise_signal(signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(press)
for _ in range(2):
    try:
        fastbp.Network([1, 2, 1]).fit([[1], [2]], [1, 2], optimizer=fastbp.BFGS(), epochs=1)
        print("trained")
    except KeyboardInterrupt:
        print("interrupted")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "module", ["numba.core.typing.builtins", "llvmlite.binding.module", "scipy.linalg._misc"]
)
def test_within_an_import_of_the_first_call(module, tmp_path):
    command, cache = [sys.executable, "-c", FIRST_CALL, module], {"FASTBP_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | cache)
    assert result.stdout.split() == ["interrupted", "trained"], result.stderr
