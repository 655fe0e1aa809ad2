"""Seeded searches over shapes, dtypes, options and stopping points, for every registry entry."""

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from harness import Method, as_parameters, snapshot, train
from memopt_core import OptionError, state_bytes
from memopt_core.options import Betas, Fragments, Indices
from memopt_core.options.text import parse_options
from support import DTYPES, ENTRIES, assert_identical, through_disk

STEPS = 5

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
every_method = pytest.mark.parametrize("name", ENTRIES)

sides = st.integers(0, 9) | st.sampled_from([1, 33, 130])
shapes = st.one_of(
    st.tuples(sides, sides), st.tuples(st.integers(3, 9), st.integers(3, 40)), st.lists(st.integers(0, 5), max_size=5)
).map(tuple)
models = st.lists(shapes, min_size=1, max_size=3).map(lambda each: {f"layer{i}.weight": s for i, s in enumerate(each)})


def values_of(spec):
    """Small enough to matter within a few steps on tiny tensors."""
    if spec.choices:
        return st.sampled_from(spec.choices)
    if spec.kind is bool:
        return st.booleans()
    if spec.kind == Fragments:
        return st.lists(st.sampled_from(["layer0", "h.1", "none", "true", "7"]), max_size=2).map(tuple)
    if spec.kind == Indices:
        return st.lists(st.integers(0, 9), max_size=3).map(tuple)
    if spec.kind is int:
        return st.integers(spec.bounds.get("at_least", spec.bounds.get("above", -2) + 1), 6)
    low = 0 if spec.bounds.get("at_least") == 0 else 1
    fractions = st.integers(low, 19 + ("below" not in spec.bounds and spec.kind != Betas)).map(lambda n: n / 20)
    return st.tuples(fractions, fractions) if spec.kind == Betas else fractions


def options_of(name, without=()):
    specs = ENTRIES[name].schema.specs()
    return st.fixed_dictionaries({}, optional={key: values_of(specs[key]) for key in specs if key not in without})


def started(name, backend, model, dtype, options):
    method = Method(name, "cpu", options | {"backend": backend})
    try:
        return method, *method.start(model, dtype)
    except OptionError:  # a combination that is refused at set-up is right too
        assume(False)


@every_method
@settings(seeded, max_examples=40)
@given(data=st.data(), model=models, dtype=st.sampled_from(DTYPES), stop=st.integers(0, STEPS - 1))
def test_any_run_resumes_exactly_and_holds_what_it_declared(name, data, model, dtype, stop):
    options = data.draw(options_of(name, without=("backend", "lr")))
    method, params, optimizer = started(name, "cpu" if dtype == torch.float32 else "torch", model, dtype, options)
    train(params, optimizer, stop)
    weights, saved = through_disk((snapshot(params), optimizer.state_dict()))
    expected = train(params, optimizer, range(stop, STEPS))
    assert all(value.isfinite().all() for value in expected.values())
    assert state_bytes(optimizer) == sum(optimizer.declared_state_bytes().values())

    resumed = method.build(copies := as_parameters(weights))
    resumed.load_state_dict(saved)
    assert_identical(train(copies, resumed, range(stop, STEPS)), expected)
    assert_identical(resumed.state_dict(), optimizer.state_dict())


@every_method
@settings(seeded, max_examples=30)
@given(data=st.data(), model=models)
def test_the_cpu_kernels_follow_the_torch_ones(name, data, model):
    # A large `eps` and an exact buffer keep a difference in the last bit from deciding a sign or a rounding.
    steady = {key: value for key, value in {"eps": 0.1, "error_storage": "full"}.items() if ENTRIES[name].takes(key)}
    options = data.draw(options_of(name, without=("backend", "lr"))) | steady
    ours, reference = (started(name, backend, model, torch.float64, options)[1:] for backend in ("cpu", "torch"))
    torch.testing.assert_close(train(*ours, STEPS), train(*reference, STEPS), rtol=1e-6, atol=1e-6)


def spellings(value):
    if isinstance(value, tuple):
        forms = st.tuples(st.sampled_from(["({})", "[{}]", '"({})"']), st.sampled_from([",", ", ", " , "]))
        return forms.map(lambda form: form[0].format(form[1].join(map(str, value))))
    return st.sampled_from([str(value), str(value).upper(), str(value).lower(), f"'{value}'"])


@every_method
@settings(seeded, max_examples=50)
@given(data=st.data())
def test_optim_args_read_back_however_they_are_spelt(name, data):
    schema, options = ENTRIES[name].schema, data.draw(options_of(name))
    equals, between = data.draw(st.sampled_from(["=", " = "])), data.draw(st.sampled_from([",", ", ", " ", " ,\n"]))
    text = between.join(f"{key}{equals}{data.draw(spellings(value))}" for key, value in options.items())
    assert parse_options(schema, text) == {key: schema.spec(key).checked(value) for key, value in options.items()}


_SCRAPS = [*"=,()[]'\" -.²٣", "betas", "k_init", "seed", "largest", "exclude_layers", "0.5", "1e999", "nan", "9" * 400]


@settings(seeded, max_examples=500)
@given(option=st.sampled_from(list(ENTRIES["nanoadam"].schema.specs())), scraps=st.lists(st.sampled_from(_SCRAPS)))
def test_any_text_gives_valid_options_or_an_option_error(option, scraps):
    schema = ENTRIES["nanoadam"].schema
    try:
        options = parse_options(schema, f"{option}={''.join(scraps)}")
    except OptionError:
        return
    assert option in options
    assert {key: schema.spec(key).checked(value) for key, value in options.items()} == options
