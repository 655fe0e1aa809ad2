"""After Ctrl-C or an exception, training goes on correctly or stops with the cause."""

import signal

import pytest

from harness import as_parameters, loss_of, snapshot, train
from support import assert_identical, through_disk


def step_with(params, optimizer, step, midway):
    """`midway` runs when the first parameter has been updated."""
    update = optimizer.update

    def halting(bucket):
        update(bucket[:1])
        midway()
        bucket[1:] and update(bucket[1:])

    optimizer.update = halting
    try:
        optimizer.backward(loss_of(params, step))
        optimizer.step()
    finally:
        del optimizer.update
        optimizer.zero_grad()


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize("step", [0, 2])
def test_ctrl_c_waits_for_the_end_of_the_step(variant, step):
    params, optimizer = variant.start_waiting()
    train(params, optimizer, step)
    with pytest.raises(KeyboardInterrupt):
        step_with(params, optimizer, step, lambda: signal.raise_signal(signal.SIGINT))
    expected = variant.start_waiting()
    train(*expected, step + 1)
    assert_identical(train(params, optimizer, range(step + 1, 5)), train(*expected, range(step + 1, 5)))


def out_of_memory():
    raise MemoryError("no room")


def ctrl_c_twice():
    for _ in range(2):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(("midway", "cause"), [(out_of_memory, MemoryError), (ctrl_c_twice, KeyboardInterrupt)])
def test_a_broken_step_stops_the_run_until_a_checkpoint_is_loaded(variant, midway, cause):
    params, optimizer = variant.start()
    weights, saved = train(params, optimizer, 1), through_disk(optimizer.state_dict())
    with pytest.raises(cause):
        step_with(params, optimizer, 1, midway)
    for action in (optimizer.step, optimizer.state_dict):
        with pytest.raises(RuntimeError, match=f"cut short by {cause.__name__}"):
            action()
    for name, value in as_parameters(weights).items():
        params[name].data = value.data
    optimizer.load_state_dict(saved)
    train(params, optimizer, range(1, 3))
    assert_identical(snapshot(params), train(*variant.start(), 3))
