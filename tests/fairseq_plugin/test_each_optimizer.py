import pytest
import torch

from commands import TWO_PROCESSES, load, logged, needs_fairseq, optimizer_flags, run_commands, train_command
from memopt_core import REGISTRY
from support import assert_identical, one_of_each_kind, sampled, share_of

pytestmark = needs_fairseq

RECIPE = ["--update-freq", 2, "--clip-norm", 0.5, "--wd", 0.1, "--lr-scheduler", "inverse_sqrt", "--warmup-updates", 2]
HALF_MODES = ["--fp16", "--bf16", "--memory-efficient-fp16", "--memory-efficient-bf16"]
BACKENDS = ["legacy_ddp", "pytorch_ddp"]
LOCAL = [name for name, entry in REGISTRY.items() if entry.local]
STREAM = "stream_adafactor"


def precisions(entry):
    if entry.local or entry.second_order:
        return ["--memory-efficient-bf16"] if entry.local else ["--amp"]
    if entry.capabilities.streams:
        return ["--memory-efficient-fp16", "--memory-efficient-bf16", "--amp"]
    return share_of(entry.name, ["--amp", *HALF_MODES])


def stop_and_resume(data, folder, *flags):
    """An unbroken run, and one that stops after three updates. The schedules must not depend on the length."""
    unbroken = train_command(data, folder / "unbroken", *flags, "--save-interval-updates", 3)
    stopped = folder / "unbroken" / "checkpoint_1_3.pt"
    return [unbroken, train_command(data, folder / "resumed", *flags, "--restore-file", stopped)]


def assert_resumed_exactly(folder):
    unbroken, resumed = load(folder / "unbroken"), load(folder / "resumed")
    assert_identical(resumed["model"], unbroken["model"])
    assert_identical(resumed["last_optimizer_state"]["state"], unbroken["last_optimizer_state"]["state"])


@pytest.mark.parametrize("name", REGISTRY)
def test_train_and_resume(name, data, tmp_path):
    """The methods take turns at the precisions."""
    entry, turn = REGISTRY[name], list(REGISTRY).index(name)
    takes_few = entry.local or entry.second_order or entry.capabilities.streams
    modes = precisions(entry) if takes_few else [*HALF_MODES[::-1], "--amp", "--cpu"]
    flags = [*optimizer_flags(name, log_every=2), *RECIPE, modes[turn % len(modes)], "--fp16-init-scale", 4]
    unbroken, resumed = run_commands(*stop_and_resume(data, tmp_path, *flags), prelude="cpu_amp")
    assert logged(resumed, "num_updates") == [4, 5, 6]
    assert logged(unbroken, "memopt_step")[0] == 2
    assert logged(unbroken, "loss")[-1] < logged(unbroken, "loss")[0]
    assert_resumed_exactly(tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", REGISTRY)
def test_train_resume_and_generate_in_every_precision(name, data, tmp_path):
    flags, modes = (
        [*optimizer_flags(name, log_every=2), *RECIPE],
        precisions(REGISTRY[name]),
    )
    commands = stop_and_resume(data, tmp_path, *flags)
    for mode in modes:
        commands += stop_and_resume(data, tmp_path / mode, *flags, mode, "--fp16-init-scale", 4)
    if generates := name in one_of_each_kind():
        saved = tmp_path / "resumed" / "checkpoint_last.pt"
        commands.append(["generate", data, "--path", saved, "--cpu", "--max-len-b", 6])
    unbroken, resumed, *others = run_commands(*commands, prelude="cpu_amp")

    assert logged(resumed, "num_updates") == [4, 5, 6]
    assert logged(unbroken, "memopt_step") == [2, 4, 6]
    if generates:
        assert "BLEU4" in others.pop()
    assert_resumed_exactly(tmp_path)
    for mode, output in zip(modes, others[::2], strict=True):
        assert_resumed_exactly(tmp_path / mode)
        assert logged(output, "loss")[0] == pytest.approx(logged(unbroken, "loss")[0], rel=0.02), mode
        assert logged(output, "memopt_step")[:1] == [2], mode
    if "--amp" in modes:
        torch.testing.assert_close(load(tmp_path / "--amp" / "unbroken")["model"], load(tmp_path / "unbroken")["model"])


@pytest.mark.parametrize(
    "name", sampled([name for name in REGISTRY if name not in (*LOCAL, STREAM)], "column_adafactor")
)
def test_two_processes_equal_one_and_resume(name, data, tmp_path):
    flags = [*optimizer_flags(name), "--clip-norm", 0.5, "--dropout", 0]
    flags += ["--adam-eps", 1e-2] if REGISTRY[name].takes("eps") else []
    flags += ["--error-storage", "full"] if REGISTRY[name].takes("error_storage") else []
    run_commands(train_command(data, tmp_path / "one", *flags, "--update-freq", 2))
    commands = []
    for backend in BACKENDS:
        commands += stop_and_resume(data, tmp_path / backend, *flags, *TWO_PROCESSES, "--ddp-backend", backend)
    bmuf = ["--use-bmuf", "--global-sync-iter", 2, "--warmup-iterations", 2, *TWO_PROCESSES]
    bmuf += ["--average-sync"] if REGISTRY[name].optimizer.averageable_state else []
    run_commands(*commands, train_command(data, tmp_path / "bmuf", *flags, *bmuf), processes=2)

    expected = load(tmp_path / "one")["model"]
    for backend in BACKENDS:
        assert_resumed_exactly(tmp_path / backend)
        torch.testing.assert_close(load(tmp_path / backend / "unbroken")["model"], expected, rtol=1e-3, atol=1e-4)
    assert load(tmp_path / "bmuf")["optimizer_history"][-1]["num_updates"] == 6


def test_streamed_passes_on_two_processes_agree_in_both_back_ends_and_resume(data, tmp_path):
    flags, commands = [*optimizer_flags(STREAM), "--update-freq", 2, "--dropout", 0, *TWO_PROCESSES], []
    for backend in BACKENDS:
        commands += stop_and_resume(data, tmp_path / backend, *flags, "--ddp-backend", backend)
    losses = logged(run_commands(*commands, processes=2, prelude="norm_check"), "loss")
    assert losses[-1] < losses[0]
    for backend in BACKENDS:
        assert_resumed_exactly(tmp_path / backend)
    first, second = (load(tmp_path / backend / "unbroken")["model"] for backend in BACKENDS)
    torch.testing.assert_close(first, second, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", one_of_each_kind(LOCAL, turn=1))
def test_local_rounds_on_two_processes(name, data, tmp_path):
    flags, commands = [*optimizer_flags(name, init_h=4), *TWO_PROCESSES], []
    for backend in BACKENDS:
        commands += stop_and_resume(data, tmp_path / backend, *flags, "--ddp-backend", backend)
    validating = [flag for flag in commands[-2] if flag != "--disable-validation"] + ["--validate-interval-updates", 1]
    quiet = train_command(data, tmp_path / "quiet", *flags)
    run_commands(
        *commands, [*validating, "--save-dir", tmp_path / "validating"], quiet, processes=2, prelude="norm_check"
    )

    for backend in BACKENDS:
        assert_resumed_exactly(tmp_path / backend)
        assert_identical(load(tmp_path / backend / "unbroken")["model"], load(tmp_path / "quiet")["model"])
    assert_identical(load(tmp_path / "validating")["model"], load(tmp_path / "quiet")["model"])
    stopped = load(tmp_path / "pytorch_ddp" / "unbroken", "checkpoint_1_3.pt")
    workers = [stopped["last_optimizer_state"], *stopped["last_optimizer_state"]["other_workers"]]
    own = [worker["worker"]["weights"][0] for worker in workers]
    assert not torch.equal(*own)
    torch.testing.assert_close(stopped["model"]["encoder.embed_tokens.weight"], sum(own) / 2)


def test_layerdrop_on_two_processes(data, tmp_path):
    flags = ["--decoder-layerdrop", 0.5, "--find-unused-parameters", *TWO_PROCESSES]
    names = ["column_adafactor", STREAM]
    run_commands(*(train_command(data, tmp_path / n, "--optimizer", n, *flags, updates=12) for n in names), processes=2)
    assert [load(tmp_path / name)["optimizer_history"][-1]["num_updates"] for name in names] == [12, 12]


def test_master_weights_do_not_undo_an_edited_checkpoint(data, tmp_path):
    flags, key = ["--optimizer", "column_adafactor", "--lr", 1e-5, "--bf16"], "decoder.layers.0.fc1.weight"
    run_commands(train_command(data, tmp_path, *flags, updates=2))
    saved = torch.load(path := tmp_path / "checkpoint_last.pt", weights_only=False)
    saved["model"][key] += 0.25
    torch.save(saved, path)
    (output,) = run_commands(train_command(data, tmp_path, *flags, updates=3))
    assert logged(output, "num_updates") == [3]
    torch.testing.assert_close(load(tmp_path)["model"][key], saved["model"][key], rtol=0, atol=0.01)
