"""Every optimizer under DDP equals one process with the combined batch."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import models
from memopt_core import create_optimizer, wrap_ddp
from memopt_core.distributed.averaging import rank, world_size
from support import ENTRIES, accumulating, assert_identical, one_of_each_kind, randn, small_options
from traffic import bytes_sent
from workers import refusal, results_of

CASES = {name: (name, {}) for name, entry in ENTRIES.items() if not entry.local}
COMPACT = [name for name, entry in ENTRIES.items() if entry.capabilities.compact]
CASES |= {f"{name}, compact": (name, {"compact_grads": True}) for name in COMPACT}
CASES["new tokens"] = ("column_adafactor", {"new_tokens": [3, 4, 60], "eps": 1e-2})
CASES["error in grad"] = ("ldadamw", {"error_storage": "grad"})


def tied_llama(seed=0, **more):
    torch.manual_seed(seed)
    return models.llama(tie_word_embeddings=True, **more)


def train(name, options, dtype=torch.float64):
    model = tied_llama(seed=rank()).to(dtype)
    options = ({"error_storage": "full"} if ENTRIES[name].takes("error_storage") else {}) | options
    optimizer = ENTRIES[name].create(model, **small_options(name, seed=rank(), **options | accumulating(name, 2)))
    wrapped, norms = wrap_ddp(model, optimizer) if world_size() > 1 else model, []
    for step in range(4):
        for micro_batch in range(2):
            ids = models.batch(2 * step + micro_batch, 6)["input_ids"][rank() :: world_size()]
            with wrapped.no_sync() if world_size() > 1 and not micro_batch else torch.enable_grad():
                optimizer.backward(wrapped(input_ids=ids, labels=ids).loss)
        norms.append(optimizer.clip_grad_norm_(float("inf") if optimizer.store.limits.scaling else 0.3))
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict(), norms


def traffic_and_buckets(compact):
    model = tied_llama(hidden_size=256, intermediate_size=704)
    optimizer = create_optimizer("nanoadam", model, compact_grads=compact)
    wrapped = wrap_ddp(model, optimizer)
    for step in range(4):
        before = bytes_sent()
        wrapped(**models.batch(step + rank())).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()
    return bytes_sent() - before, wrapped._get_ddp_logging_data()["total_parameter_size_bytes"]


def partly_used():
    """Only rank 0 uses the second layer, and no rank the third."""
    layers = models.seeded(lambda: torch.nn.ModuleList(torch.nn.Linear(8, 8, bias=index == 0) for index in range(3)))
    layers.forward = lambda inputs: layers[1](layers[0](inputs)) if rank() == 0 else layers[0](inputs)
    optimizer = create_optimizer("nanoadam", layers, k_init=0.5, weight_decay=0.1, compact_grads=True)
    wrapped = wrap_ddp(layers, optimizer)
    wrapped(torch.ones(2, 8)).sum().backward()
    optimizer.step()
    return layers.state_dict(), [layer.weight in optimizer.state for layer in layers]


def with_changing_paths(name):
    """Each rank and micro-batch has its own draw of whether it reaches the norm, and whether the matrix."""
    model = models.seeded(lambda: torch.nn.ModuleList([torch.nn.Linear(64, 64, bias=False), torch.nn.LayerNorm(64)]))
    model.forward = lambda inputs, path: sum(model[index](inputs) for index in ((0,), (1,), (0, 1))[path])
    model[0].weight.data[:, : 8 * rank()] = 0  # as if only the first rank had loaded these
    optimizer = create_optimizer(name, model, **accumulating(name, 2))
    wrapped = wrap_ddp(model, optimizer, find_unused_parameters=True)
    for step, paths in enumerate(torch.randint(3, (12, 2), generator=torch.Generator().manual_seed(rank()))):
        with wrapped.no_sync():
            wrapped(randn(4, 64, seed=step + rank()), paths[0]).sin().mean().backward()
        wrapped(randn(4, 64, seed=step - rank() + 50), paths[1]).sin().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def mistakes():
    model, other = tied_llama(), tied_llama()
    optimizer = create_optimizer("nanoadam", model, compact_grads=True)
    plain = refusal(lambda: DistributedDataParallel(model)(**models.batch(0)).loss.backward())
    optimizer = create_optimizer("nanoadam", other, compact_grads=True)
    wrapped = wrap_ddp(other, optimizer)
    optimizer.remove_hooks()
    return plain, refusal(lambda: wrapped(**models.batch(0)))


def cases_on(processes):
    """On three, one method of each kind runs, with each of its gradient stores."""
    names = ENTRIES if processes == 2 else one_of_each_kind(turn=1)
    return [case for case, (name, _) in CASES.items() if name in names]


def on_each_rank(folder):
    return {
        "runs": {case: train(*CASES[case]) for case in cases_on(world_size())},
        "bf16": {case: train(*CASES[case], torch.bfloat16) for case in cases_on(world_size())},
        "partly used": partly_used(),
        "changing paths": [with_changing_paths(name) for name in COMPACT],
        "traffic": [traffic_and_buckets(compact) for compact in (True, False)],
        "mistakes": mistakes(),
    }


@pytest.mark.parametrize("processes", [2, 3])
def test_ddp(processes, tmp_path):
    first, *others = results_of(on_each_rank, processes, tmp_path)
    for other in others:
        for part in ("runs", "bf16", "partly used", "changing paths"):
            assert_identical(other[part], first[part])
    expected = {case: train(*CASES[case]) for case in cases_on(processes)}
    torch.testing.assert_close(first["runs"], expected, rtol=1e-3, atol=1e-4)
    assert first["partly used"][1] == [True, True, False]
    (sent, bucket_bytes), (dense_sent, dense_bucket_bytes) = first["traffic"]
    assert 0.005 * dense_sent < sent <= 0.02 * dense_sent
    assert bucket_bytes < 0.002 * dense_bucket_bytes
    assert "wrap_ddp" in first["mistakes"][0]
    assert "no longer takes them" in first["mistakes"][1]
