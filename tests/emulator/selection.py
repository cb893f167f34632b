"""Which emulated cases of the tests outside `tests/cuda` are run.

Those tests are written for every backend. Emulating all their cases takes too long, so
without `--emulate-all` each test is emulated only in its first case.
"""

import pytest

TOO_LARGE = {
    "test_it_learns_the_digits",
    "test_large_categories_stay_exact_in_training",
    "test_large_shapes",
    "test_nothing_to_learn_from",
}
"""These need the speed of a real card."""

ALSO_FUSED = {
    "test_a_step_with_dropout_follows_the_thinned_networks_gradient",
    "test_every_operation_on_every_route",
    "test_members_lie_along_the_grid",
    "test_with_every_option_backends_agree",
}
"""Each fused kernel takes a second or more to compile, so only these are also run on sm_90."""


def mark(items, everything):
    """Skip the cases that are not emulated. Those that the quick suite can spare become slow."""
    emulated = set()
    for item in items:
        card = _emulated_card(item)
        if card is None or item.path.parent.name == "cuda":
            continue
        if item.originalname in TOO_LARGE:
            _skip(item, "too large to emulate")
        elif everything or (_is_routine(item, card) and (item.function, card) not in emulated):
            emulated.add((item.function, card))
            if card != "sm_75" or "every_route" not in item.fixturenames:
                item.add_marker(pytest.mark.slow)
        else:
            _skip(item, "emulated only with --emulate-all")


def _skip(item, reason):
    item.add_marker(pytest.mark.not_emulated)
    item.add_marker(pytest.mark.skip(reason=reason))


def _emulated_card(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return next((p for p in parameters if isinstance(p, str) and p.startswith("sm_")), None)


def _is_routine(item, card):
    if hasattr(item.function, "hypothesis"):
        return False
    return card == "sm_75" or (card == "sm_90" and item.originalname in ALSO_FUSED)
