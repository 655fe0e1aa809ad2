"""Resuming on another number of ranks, through `torch.distributed.checkpoint` and through full state dicts."""

import pytest
import torch
import torch.distributed.checkpoint as checkpointer
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

import models
import writes_shards
from memopt_core import MemoptOptimizer
from memopt_core.distributed.averaging import rank, world_size
from memopt_core.distributed.shards import is_sharded
from memopt_core.options import KernelOptions
from memopt_core.registry import Entry
from memopt_core.state import Buffer
from memopt_core.state.checkpoint import FORMAT_VERSION
from support import ENTRIES, ROOT, assert_identical, randn, small_options
from workers import refusal, results_of

pytestmark = pytest.mark.filterwarnings("ignore:.*single process")


class WithoutAxis(MemoptOptimizer):
    method, schema = "without_axis", KernelOptions

    def declare(self, member):
        return {"total": Buffer(tuple(member.weights.shape), member.weights.dtype)}

    def update(self, bucket):
        for member in bucket:
            member.apply(member.state["total"].add_(member.read_grad()))


METHODS = {name: entry for name, entry in ENTRIES.items() if entry.capabilities.shards}
METHODS["without_axis"] = Entry(WithoutAxis, "Declares no shard axis")
TIED_TO_SHARDS = ["nanoadam", "sparse_mfac", "without_axis"]
WAYS = ["sharded", "full", "full from rank 0", "direct"]
WIDER = {torch.int16: torch.int32}  # gloo cannot gather it
RELEASED = ROOT / "tests" / "checkpoints" / writes_shards.FOLDER


class Network(nn.Module):
    """On three ranks, four experts and the sides of 4 and 1 leave a rank with nothing."""

    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(randn(4, 5, 9) / 3)
        self.layers = nn.Sequential(Conv1D(11, 9), nn.Tanh(), nn.Linear(11, 4), nn.Linear(4, 7), nn.Linear(7, 1))

    def forward(self, inputs):
        return (self.layers((inputs @ self.experts).tanh().sum(0) * 20) - inputs[:, :1]).square().mean()


def start(name, **options):
    model = models.seeded(Network).double()
    if world_size() > 1:
        fully_shard(model)
    options = (small_options(name) if name in ENTRIES else {}) | options
    return model, METHODS[name].create(model, backend="torch", **options)


def train(model, optimizer, steps):
    for step in steps:
        model(randn(6, 5, seed=step).double()[rank() :: world_size()]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [(param.full_tensor() if is_sharded(param) else param).detach() for param in model.parameters()]


def state_of(model, optimizer, **options):
    parts = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    return dict(zip(("model", "optimizer"), parts, strict=True))


def restore(model, optimizer, saved, **options):
    set_model_state_dict(model, saved.get("model", {}), options=StateDictOptions(**options))
    set_optimizer_state_dict(model, optimizer, saved.get("optimizer", {}), options=StateDictOptions(**options))


def saved_midway(name, folder):
    """Returns the weights of the unbroken run. ColumnAdam is in mid-round."""
    model, optimizer = start(name)
    train(model, optimizer, range(2))
    checkpointer.save(state_of(model, optimizer), checkpoint_id=folder / name)
    full = state_of(model, optimizer, full_state_dict=True)
    if rank() == 0:
        torch.save(full, folder / name / "full.pt")
    return train(model, optimizer, range(2, 4))  # its collectives also wait for the file


def resumed(name, folder, way, **options):
    """The weights at the end, or the refusal."""
    model, optimizer = start(name, **options)

    def load():
        if way == "sharded":
            checkpointer.load(saved := state_of(model, optimizer), checkpoint_id=folder / name)
            return restore(model, optimizer, saved)
        saved = torch.load(folder / name / "full.pt", weights_only=True)
        if way == "direct":
            optimizer.load_state_dict(saved["optimizer"])
            saved["optimizer"] = state_of(model, optimizer, full_state_dict=True)["optimizer"]
        from_first = way == "full from rank 0" and world_size() > 1
        saved = {} if from_first and rank() else saved
        return restore(model, optimizer, saved, full_state_dict=True, broadcast_from_rank0=from_first)

    outcome = refusal(load)
    return train(model, optimizer, range(2, 4)) if outcome == "accepted" else outcome


def all_resumed(folder, ways=WAYS):
    return {(name, way): resumed(name, folder, way) for name in METHODS for way in ways}


def from_the_release(name, through_a_full_state_dict=False):
    """As that release's manual said, with no call of ours."""
    model, optimizer = writes_shards.start(name)
    checkpointer.load(saved := {name: state_of(model, optimizer)}, checkpoint_id=RELEASED)
    options = {}
    if through_a_full_state_dict:
        saved = tree_map_only(DTensor, lambda part: part.to(WIDER.get(part.dtype, part.dtype)).full_tensor(), saved)
        (model, optimizer), options = writes_shards.start(name), {"full_state_dict": True, "broadcast_from_rank0": True}
    if (outcome := refusal(lambda: restore(model, optimizer, saved[name], **options))) != "accepted":
        return outcome
    assert {group["format_version"] for group in optimizer.param_groups} == {FORMAT_VERSION}
    return writes_shards.train(model, optimizer, range(2, 4))


def on_two_ranks(folder):
    return {
        "unbroken": {name: saved_midway(name, folder / "2") for name in METHODS},
        "from 1": all_resumed(folder / "1", WAYS[::2]),
        "from 2": all_resumed(folder / "2", WAYS[2:]),
        "other options": resumed("ldadamw", folder / "2", "sharded", rank=5),
        "released": [{name: from_the_release(name, full) for name in writes_shards.OPTIONS} for full in (False, True)],
    }


def on_three_ranks(folder):
    return {"from 2": all_resumed(folder / "2"), "released": from_the_release("ldadamw")}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """By the number of ranks."""
    folder = tmp_path_factory.mktemp("moves")
    found = {1: {"unbroken": {name: saved_midway(name, folder / "1") for name in METHODS}}}
    found[2], found[3] = results_of(on_two_ranks, 2, folder)[0], results_of(on_three_ranks, 3, folder)[0]
    found[1]["from 2"] = all_resumed(folder / "2")
    return found


@pytest.mark.parametrize(("then", "now"), [(2, 3), (2, 1), (1, 2), (2, 2)])
@pytest.mark.parametrize("name", METHODS)
def test_a_run_continues_as_it_would_have_or_is_refused(runs, name, then, now):
    outcomes = {way: outcome for (method, way), outcome in runs[now][f"from {then}"].items() if method == name}
    assert len(outcomes) >= 2
    for way, outcome in outcomes.items():
        if then == now:
            assert_identical(outcome, runs[then]["unbroken"][name])
        elif name in TIED_TO_SHARDS:
            assert f"saved in {then} shard" in outcome, way
            assert f"now has {now}. {name} lays it out within each shard" in outcome, way
        else:
            assert not isinstance(outcome, str), (way, outcome)
            torch.testing.assert_close(outcome, runs[1]["unbroken"][name], rtol=1e-6, atol=1e-7)


def test_the_saved_options_and_layout_win(runs):
    assert_identical(runs[2]["other options"], runs[2]["unbroken"]["ldadamw"])


def test_the_releases_shards_load_on_as_many_ranks(runs):
    for continued in runs[2]["released"]:
        torch.testing.assert_close(continued, torch.load(RELEASED / "later.pt"), rtol=1e-4, atol=1e-5)
    assert "Format 1 cannot be cut anew. Resume on as many ranks as before and save again" in runs[3]["released"]


def test_other_libraries_optimizers_are_left_alone(tmp_path):
    state_of(*start("ldadamw"))
    model = nn.Linear(2, 2)
    checkpointer.save(state_of(model, torch.optim.SGD(model.parameters())), checkpoint_id=tmp_path)
    with pytest.raises(checkpointer.CheckpointException, match="Missing key"):
        checkpointer.load(state_of(model, torch.optim.Adam(model.parameters())), checkpoint_id=tmp_path)
