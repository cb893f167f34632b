"""What one call of training leaves for the next: the optimizer's state, and schedules' clocks."""

import functools
import pickle
import pickletools

import numpy as np
import pytest

import fastbp
from fastbp.schedules import Cosine, WarmUp
from fastbp.sklearn import MLPRegressor

from ..helpers import Case, assert_close, parameters

CASE = Case()
X, Y = CASE.data()
IN_ORDER = {"epochs": 3, "batch_size": 8, "shuffle": False}


def untrained_copy(network):
    copy = CASE.network("numpy")
    copy.assign(network)
    return copy


def in_order(optimizer):
    steps = isinstance(optimizer, fastbp.Optimizer)
    return IN_ORDER | {"optimizer": optimizer} | ({} if steps else {"batch_size": None})


def check_starts_afresh(network, optimizer, **options):
    fresh = untrained_copy(network)
    network.fit(X, Y, **in_order(optimizer) | options)
    fresh.fit(X, Y, **in_order(optimizer))
    assert np.array_equal(parameters(network), parameters(fresh))


@pytest.mark.parametrize("earlier", [0.1, Cosine(0.1, epochs=3), lambda epoch: 0.1 / (1 + epoch)])
@pytest.mark.parametrize("new", [Cosine(0.1, epochs=4), lambda epoch: [0.3, 0.2, 0.1][int(epoch)]])
def test_a_new_schedule_starts_at_its_beginning(earlier, new):
    network = CASE.network("numpy")
    network.fit(X, Y, optimizer=fastbp.SGD(earlier), **IN_ORDER)
    check_starts_afresh(network, fastbp.SGD(new))


def test_an_equal_schedule_carries_on_through_a_file_and_past_another(tmp_path):
    network, unbroken = CASE.network("numpy"), CASE.network("numpy")
    for _ in range(2):
        network.fit(X, Y, optimizer=fastbp.SGD(lambda epoch: 0.1 / (1 + epoch)), **IN_ORDER)
        network.step(0 * network.gradients(X, Y), fastbp.SGD(Cosine(1, epochs=9)))
        network.save(tmp_path / "network")
        network = fastbp.load(tmp_path / "network", "numpy")
    unbroken.fit(X, Y, optimizer=fastbp.SGD(lambda t: 0.1 / (1 + t)), **IN_ORDER | {"epochs": 6})
    assert np.array_equal(parameters(network), parameters(unbroken))


def test_a_schedule_that_decays_with_each_call_is_refused():
    rates = (0.1 * 0.99**call for call in range(10**6))
    with pytest.raises(ValueError, match="not on how often it is called"):
        CASE.network("numpy").fit(X, Y, optimizer=fastbp.SGD(lambda epoch: next(rates)))


def dropping_after(last):
    """Between epochs 19 and 30, its coarse digest does not depend on `last`."""
    return lambda epoch: 0.1 if epoch < last else 0.01


@pytest.mark.parametrize("reopened", [False, True])
def test_a_schedule_that_is_nearly_an_earlier_one_is_refused(reopened):
    network = CASE.network("numpy")
    network.fit(X, Y, optimizer=fastbp.SGD(dropping_after(20)), **IN_ORDER | {"epochs": 21})
    network = pickle.loads(pickle.dumps(network)) if reopened else network
    with pytest.raises(ValueError, match=r"nearly the same rates.*21 epochs.*restart=True"):
        network.fit(X, Y, optimizer=fastbp.SGD(dropping_after(20.7)))
    fresh = untrained_copy(network)
    network.fit(X, Y, optimizer=fastbp.SGD(dropping_after(20)), **IN_ORDER)
    fresh.fit(X, Y, optimizer=fastbp.SGD(0.01), **IN_ORDER)
    assert np.array_equal(parameters(network), parameters(fresh))


@pytest.mark.parametrize("same_object", [True, False])
def test_a_schedule_whose_rate_a_callback_lowers_carries_on(same_object):
    def trained(*epochs):
        network, peak = CASE.network("numpy"), np.array(0.1)

        def schedule(epoch):
            return peak / (1 + epoch)

        def lower(history):
            peak[...] *= 0.5

        for count in epochs:
            optimizer = fastbp.SGD(schedule if same_object else lambda epoch: schedule(epoch))
            network.fit(X, Y, optimizer=optimizer, callback=lower, **IN_ORDER | {"epochs": count})
        return parameters(network)

    assert np.array_equal(trained(2, 1, 3), trained(6))


def test_a_new_schedule_for_each_step_is_not_replayed():
    network, calls = CASE.network("numpy"), []
    note = calls.append
    for _ in range(300):
        network.step(
            network.gradients(X, Y), fastbp.SGD(lambda epoch: note(epoch) or 0.1 / (1 + epoch))
        )
    assert len(calls) < 300 * 30


def test_built_in_schedules_are_told_apart_by_value():
    network = CASE.network("numpy")
    network.fit(X, Y, optimizer=fastbp.SGD(WarmUp(0.1, 0.21)), **IN_ORDER)
    check_starts_afresh(pickle.loads(pickle.dumps(network)), fastbp.SGD(WarmUp(0.1, 0.24)))


@pytest.mark.parametrize("is_method", [True, False])
def test_the_work_of_a_step_does_not_grow_with_the_steps_before_it(is_method):
    class Agent:
        calls = 0

        def rate(self, epoch):
            self.calls += 1
            return 0.1 / (1 + epoch)

    network, agent, calls = CASE.network("numpy"), Agent(), []
    for _ in range(40):
        schedule = agent.rate if is_method else functools.partial(Agent.rate, agent)
        agent.calls = 0
        network.step(network.gradients(X, Y), fastbp.SGD(schedule))
        calls.append(agent.calls)
    assert calls[-1] == calls[1] < (30 if is_method else 1000)


def test_step_refuses_a_schedule_that_has_ended_and_not_one_that_pauses():
    network = CASE.network("numpy")
    for schedule in (WarmUp(0.1, 2), lambda epoch: 0.1 * (epoch % 2), Cosine(0.1, 3)):
        for _ in range(3):
            network.step(network.gradients(X, Y), fastbp.Adam(schedule))
    with pytest.raises(ValueError, match="a rate of 0 from its epoch 3 on"):
        network.step(network.gradients(X, Y), fastbp.Adam(schedule))


def test_a_schedule_gives_the_same_bits_however_the_epochs_are_taken(backend):
    options = {"batch_size": 3, "optimizer": fastbp.Adam(Cosine(0.01, 12))}
    whole, parts = (CASE.network(backend, "float64") for _ in range(2))
    whole.fit(X, Y, epochs=12, **options)
    for _ in range(12):
        parts.fit(X, Y, epochs=1, **options)
    assert np.array_equal(parameters(whole), parameters(parts))


def test_a_run_at_rate_0_is_refused_and_restart_mends_it():
    network, optimizer = CASE.network("numpy"), fastbp.Adam(Cosine(0.1, epochs=3))
    network.fit(X, Y, optimizer=optimizer, **IN_ORDER)
    before = pickle.dumps(network)
    for call in (
        lambda: network.fit(X, Y, optimizer=optimizer, epochs=10**9),
        lambda: network.fit([(X, Y)], optimizer=optimizer),
        lambda: network.fit([(X, Y)], optimizer=fastbp.Adam(WarmUp(0.1, 1)), epochs=1),
        lambda: network.minimize(lambda: network.gradients(X, Y), optimizer),
    ):
        with pytest.raises(ValueError, match=r"a rate of 0.*restart=True"):
            call()
    with pytest.raises(ValueError, match="X must be finite"):
        network.fit(X * np.nan, Y, optimizer=optimizer, restart=True)
    assert pickle.dumps(network) == before
    check_starts_afresh(network, optimizer, restart=True)


def test_a_warm_up_may_be_taken_one_step_to_a_call():
    network, other = CASE.network("numpy"), CASE.network("numpy")
    for _ in range(3):
        network.fit(X, Y, epochs=1, optimizer=fastbp.Adam(WarmUp(0.1, 2)))
    other.fit(X, Y, epochs=3, optimizer=fastbp.Adam(WarmUp(0.1, 2)))
    assert np.array_equal(parameters(network), parameters(other))


KINDS = [fastbp.SGD(), fastbp.SGD(momentum=0.9), fastbp.Adam(), fastbp.LBFGS(), fastbp.BFGS()]


@pytest.mark.parametrize("optimizer", KINDS[1:])
def test_state_does_not_outlive_another_kind_of_optimizer(optimizer):
    for other in (kind for kind in KINDS if kind is not optimizer):
        network = CASE.network("numpy")
        for each in (optimizer, other):
            network.fit(X, Y, **in_order(each))
        check_starts_afresh(network, optimizer)


def test_an_overflowed_state_is_never_committed(backend):
    network = fastbp.Network.from_arrays([[[0.0]]], [[0.0]], backend=backend)
    before = pickle.dumps(network)
    with pytest.raises(FloatingPointError, match="diverged in epoch 1"):
        network.fit([[1e25]], [1], epochs=1)
    with pytest.raises(FloatingPointError, match="diverged in epoch 1"):
        network.step(network.gradients([[1e25]], [1]), fastbp.Adam())
    assert pickle.dumps(network) == before


def test_an_old_pickle_with_an_overflowed_state_keeps_its_weights():
    original, network = CASE.network("numpy"), fastbp.Network.__new__(fastbp.Network)
    stored, state = original.__getstate__(), np.full((2, 84), np.inf, np.float32)
    del stored["training"]
    network.__setstate__(stored | {"progress": (np.random.default_rng(0), state, 5, 1)})
    assert np.array_equal(parameters(network), parameters(original))
    check_starts_afresh(network, fastbp.Adam())


@pytest.mark.parametrize("part", ["parameters", "optimizer's state"])
def test_what_would_not_open_is_not_saved(tmp_path, part):
    network = CASE.network("numpy")
    network.fit(X, Y, epochs=1)
    (network.weights[0] if part == "parameters" else network._model.progress.state)[0, 0] = np.nan
    for save in (lambda: network.save(tmp_path / "network"), lambda: pickle.dumps(network)):
        with pytest.raises(ValueError, match=f"{part} must be finite to be saved"):
            save()


@pytest.mark.parametrize(
    ("size", "limit"), [(1e25, 1), (1e30, 1), (1e37, 1e9), (10, 1), (1e-2, 1e-3), (1e20, 1e38)]
)
def test_clipping_a_gradient_of_any_size(every_route, size, limit):
    # The loss has a slope of 1, so the gradient is the row itself, and 1 for the bias.
    network = fastbp.Network.from_arrays(
        [[[0.0, 0.0]]], [[0.0]], loss="absolute_error", backend=every_route
    )
    network.fit([[3 * size, 4 * size]], [1], epochs=1, optimizer=fastbp.SGD(1, clip_norm=limit))
    gradient = np.array([3 * size, 4 * size, 1])
    wanted = gradient * min(1, limit / (np.linalg.norm(gradient) + 1e-6))
    assert_close(parameters(network), wanted, 1e-6)


def test_a_norm_beyond_all_range_is_reported_and_not_zeroed(backend):
    network = fastbp.Network.from_arrays([[[0.0]]], [[0.0]], backend=backend)
    with pytest.raises(FloatingPointError, match="diverged"):
        network.step(network.gradients([[1e37]], [1]), fastbp.SGD(clip_norm=1e-3))


def test_pickles_name_only_public_modules():
    network = Case(loss=fastbp.Huber(2)).network("numpy")
    history = network.fit(X, Y, epochs=1, optimizer=fastbp.LBFGS())
    things = [network, history, network.gradients(X, Y), network.trace(X, Y), *KINDS]
    things.append(MLPRegressor(max_iter=1).partial_fit(X, Y))
    texts = {text for _, text, _ in pickletools.genops(pickle.dumps(things)) if type(text) is str}
    modules = {text.partition(":")[0] for text in texts if text.startswith("fastbp")}
    assert modules == {"fastbp", "fastbp.sklearn"}
