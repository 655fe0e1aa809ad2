"""What can be shown of a GPU run without one: counts, the choice of kernels, and the script that a user runs."""

import json
import sys
import zipfile

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from memopt_core import REGISTRY, NanoAdam, kernels
from memopt_core.binding import Binding
from memopt_core.distributed import averaging
from memopt_core.distributed.shards import Shard
from memopt_core.gradients import block_entries
from memopt_core.kernels.layout import BlockLayout
from memopt_core.optimizers.ldadamw import cholesky_qr
from processes import run_script
from support import ROOT, needs_triton, randn, run, small_options, through_disk

COMPACT = [name for name, entry in REGISTRY.items() if entry.capabilities.compact]


def counts_of(*methods, layers):
    script = ROOT / "benchmarks" / "operation_counts.py"
    output = run_script(script, *methods, "--layers", layers, env={"TRITON_INTERPRET": "0"})
    rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return {row.pop("method"): row for row in rows}


@needs_triton
def test_a_step_takes_few_launches_and_no_more_operations_than_loras():
    counts = counts_of("lora", *COMPACT, layers=8)
    totals = {name: sum(each["operations"] + each["launches"] for each in counts[name].values()) for name in counts}
    for name in COMPACT:
        assert 0 < counts[name]["step"]["launches"] <= 5
        assert counts[name]["step"]["operations"] < 10
        assert max(counts[name][phase]["operations"] for phase in ("clip", "own clip")) < 25
        assert totals[name] <= totals["lora"]


@needs_triton
def test_no_later_step_compiles_or_waits_and_low_rank_launches_ignore_the_depth():
    methods = [name for name, entry in REGISTRY.items() if not entry.second_order]
    counts = counts_of("adamw", *methods, layers=1)
    for name, phases in ((name, counts[name]) for name in methods):
        assert phases["step"]["launches"] > 0
        phases["forward"]["waits"] -= counts["adamw"]["forward"]["waits"]  # Transformers' own
        if name == "ldadamw":  # on sides this narrow, its power iteration first runs in the second step
            phases["step"]["compilations"] -= 2
        assert [(each["compilations"], each["waits"]) for each in phases.values()] == [(0, 0)] * 5, name
    for name, phases in counts_of("apollo", "ldadamw", "dct_adamw", layers=3).items():
        assert phases["step"]["launches"] == counts[name]["step"]["launches"], name


@pytest.mark.parametrize("name", REGISTRY)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fallback_reads_no_value(name, dtype):
    """A meta tensor has none to read."""
    param = torch.empty(40, 50, dtype=dtype, device="meta", requires_grad=True)
    optimizer = REGISTRY[name].optimizer([param], **small_options(name, log_every=0, backend="torch"))
    member = next(optimizer.members())
    member.state = optimizer.state[param] = optimizer._new_state(member)
    param.grad = torch.empty_like(param)
    optimizer.param_groups[0].setdefault("shared", {"step": 1, "gram": param.new_empty(3, 3, dtype=torch.float64)})
    for _ in range(4):
        member.state["step"] += 1
        with torch.no_grad():
            optimizer._update([member])
    assert param._version > 0


def test_the_fallbacks_embedding_reads_no_value():
    out, ids = torch.empty(82, device="meta"), torch.empty(9, dtype=torch.int64, device="meta")
    selection = kernels.kernels_for("torch", out.device).select_blocks(
        out.new_empty(8192), BlockLayout(8192, 4096, 0.01), 0
    )
    block_entries.add_embedding(kernels.reference, out, ids, out.new_empty(9, 64), 0, selection)
    assert out._version > 0


def test_tiles_start_and_end_on_multiples_of_64(monkeypatch):
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation is torch.ops.aten.mm.default:
                bands.append((args[0].storage_offset(), len(args[0])))
            return operation(*args, **kwargs or {})

    monkeypatch.setattr(block_entries, "_CPU_TILE_ENTRIES", 37 * 150)
    reference, bands, left, right = kernels.kernels_for("torch", torch.device("cpu")), [], randn(5, 320), randn(5, 37)
    selection = reference.select_blocks(randn(320 * 37), BlockLayout(320 * 37, 100, 0.3), False)
    with Products():
        block_entries.add_tiled_product(reference, out := torch.zeros(selection.layout.count), left, right, selection)
    assert bands == [(0, 128), (128, 128), (256, 64)]
    torch.testing.assert_close(out, (left.T @ right).view(-1)[selection.positions()])


@pytest.mark.parametrize("rank", [8, 1, 0])
def test_cholesky_qr_is_orthonormal_with_the_same_span(rank):
    rows = randn(3, 8, rank) @ randn(3, rank, 200, seed=1) * (torch.arange(200) < 100) + 1e-12 * randn(
        3, 8, 200, seed=2
    )
    basis = cholesky_qr(rows)
    torch.testing.assert_close(basis @ basis.mT, torch.eye(8).expand(3, 8, 8), rtol=0, atol=1e-5)
    expected = torch.linalg.qr(rows.double().mT).Q.mT.float()
    torch.testing.assert_close(basis[:, :rank].abs(), expected[:, :rank].abs(), rtol=0, atol=1e-5)


@needs_triton
@pytest.mark.parametrize(
    ("capability", "version", "cause"),
    [((7, 5), "3.7.1", "which a T4 lacks"), ((9, 0), "3.3.1", "needs Triton 3.4"), ((9, 0), "3.7.1", "no C compiler")],
)
def test_auto_falls_back_with_one_warning_that_gives_the_cause(capability, version, cause, monkeypatch, caplog):
    def launch(*_):
        raise RuntimeError("no C compiler")

    zeros = torch.zeros
    monkeypatch.setattr(torch, "zeros", lambda *shape, device: zeros(*shape))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a T4")
    monkeypatch.setattr("triton.__version__", version)
    monkeypatch.setattr("memopt_core.kernels.triton.add_rounded", launch)
    assert [kernels._fastest(torch.device("cuda", index)) for index in range(2)] == ["torch"] * 2
    assert caplog.text.count(cause) == 1


def test_each_averaged_bucket_has_one_dtype():
    tensors = [torch.ones(3, dtype=dtype) for dtype in (torch.bfloat16, torch.float32, torch.bfloat16)]
    assert [{piece.dtype for piece in bucket} for bucket in averaging._buckets(tensors)] == [
        {torch.bfloat16},
        {torch.float32},
    ]


def test_offloaded_shards_are_sent_from_the_meshs_device(monkeypatch):
    seen = []

    def collective(*tensors, group):
        seen.append(tensors[-1].device.type)
        raise ConnectionError

    shard = Shard(None, 0, 2, "meta")
    sends = {"all_reduce": shard.summed, "all_gather": lambda own: shard.joined(own, 4)}
    for name, send in (sends | {"all_to_all_single": lambda own: shard.rows_to_columns(own, 4)}).items():
        monkeypatch.setattr(torch.distributed, name, collective)
        with pytest.raises(ConnectionError):
            send(torch.ones(2, 2))
    assert seen == ["meta"] * 3


def test_a_framework_resumes_without_a_second_copy():
    optimizer = NanoAdam([param := randn(9, 9).requires_grad_()])
    param.grad = randn(9, 9)
    optimizer.step()
    held = optimizer.state[param]["exp_avg"].data_ptr()
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[param]["exp_avg"].data_ptr() == held
    with Binding(optimizer, torch.nn.ParameterList()).loading([]):
        optimizer.load_state_dict(saved := through_disk(optimizer.state_dict()))
    assert optimizer.state[param]["exp_avg"].data_ptr() == saved["state"][0]["exp_avg"].data_ptr()


def gpu_script(command, folder, **env):
    (folder / "numba.py").write_text("raise ImportError('not installed')")
    env |= {"PYTHON": sys.executable, "PYTHONPATH": str(folder)}
    return run(ROOT / "scripts" / "gpu.sh", command, folder / "out", "--dry-run", env=env, cwd=folder)


def test_the_headline_runs_dry_without_numba(tmp_path):
    assert "Numba cannot be imported" in gpu_script("headline", tmp_path)
    rows = [json.loads(line) for line in (tmp_path / "out" / "headline.jsonl").read_text().splitlines()]
    runs = [row for row in rows if "method" in row]
    assert len(runs) == 8
    for row in runs:
        assert row["loss_falls"]
        assert min(row["tokens_per_second"], row["host_seconds"]) > 0
        assert (row["estimated_bytes"] is None) == (row["method"] == "frozen")


def test_the_headline_notices_a_loss_that_is_not_finite(monkeypatch):
    from gpu import training

    def spoil(self, args, state, control, model, **_):
        self.ends[state.global_step] = state.global_step
        model.lm_head.weight.data[0] = torch.nan

    monkeypatch.setattr(training._Clock, "on_step_end", spoil)
    assert not training.measure(training.Run("frozen", False, 1, "cpu"))["loss_falls"]


def test_the_gpu_tests_run_dry_with_a_wheel_that_was_brought_along(tmp_path):
    with zipfile.ZipFile(tmp_path / "brought-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("brought.py", "open('was-imported', 'w').close()")
        wheel.writestr("brought-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: brought\nVersion: 1\n")
        wheel.writestr("brought-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("brought-1.dist-info/RECORD", "")
    gpu_script("tests", tmp_path, WHEELS=str(tmp_path), PYTEST_ADDOPTS="-p brought")
    report = json.loads((tmp_path / "out" / "tests.json").read_text())
    assert report["passed"] > len(REGISTRY)
    assert (report["not run"], report["others"]) == (0, {})
    assert (tmp_path / "was-imported").exists()
