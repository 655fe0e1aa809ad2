"""The column method on the contributors' page."""

import re
import runpy

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from support import ROOT, randn


@pytest.mark.parametrize("compact", [False, True])
def test_it_steps_by_the_sign_on_some_input_features(compact, tmp_path):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "contributing.md").read_text(), re.DOTALL)
    (tmp_path / "method.py").write_text(next(code for code in snippets if "ColumnLion" in code))
    layer, inputs = Conv1D(6, 20), randn(5, 20)
    optimizer = runpy.run_path(tmp_path / "method.py")["ColumnLion"](
        layer.parameters(), 0.1, rank=3, compact_grads=compact
    )
    optimizer.attach(layer)
    before = layer.weight.detach().clone()
    layer(inputs).sum().backward()
    optimizer.step()
    change = layer.weight.detach() - before
    trained = change.any(1)
    assert trained.sum() == 3
    torch.testing.assert_close(change[trained], -0.1 * inputs.sum(0).sign()[trained, None].expand(3, 6))
