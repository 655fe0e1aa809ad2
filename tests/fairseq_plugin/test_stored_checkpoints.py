import torch

from commands import load, needs_fairseq, run_commands, train_command
from stored_runs import FAIRSEQ_FLAGS, FOLDER

pytestmark = needs_fairseq


def test_released_checkpoints_continue(data, tmp_path):
    stored = {folder: tmp_path / folder.parent.name for folder in FOLDER.glob("defaults.v*/fairseq")}
    assert stored
    run_commands(
        *(
            train_command(data, output, *FAIRSEQ_FLAGS, "--restore-file", folder / "checkpoint.pt", updates=4)
            for folder, output in stored.items()
        )
    )
    for folder, output in stored.items():
        before, expected, found = load(folder, "checkpoint.pt")["model"], torch.load(folder / "later.pt"), load(output)
        # In bf16, another CPU rounds some entries the other way.
        error, change = (
            sum((other[key].float() - value.float()).square().sum() for key, value in expected.items()).sqrt()
            for other in (found["model"], before)
        )
        assert error < 0.2 * change
