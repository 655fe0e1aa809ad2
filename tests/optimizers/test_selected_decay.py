"""NanoAdam's `decay_selected_only`."""

import pytest
import torch

from memopt_core import NanoAdam
from support import every_backend, randn

RATES = {"lr": 0.02, "weight_decay": 0.5}


@every_backend
@pytest.mark.parametrize("compared", ["selected", "all"])
def test_it_is_adamw_on_the_selection_alone(backend, device, compared):
    """A group of each kind steps together, and neither may take the other's decay."""
    start, grads = randn(4, 16).double(), randn(5, 4, 16, seed=1).double()
    params = {kind: start.to(device, copy=True).requires_grad_() for kind in ("selected", "all")}
    groups = [{"params": [param], "decay_selected_only": kind == "selected"} for kind, param in params.items()]
    ours = NanoAdam(groups, k_init=0.25, block_size=16, backend=backend, **RATES)
    chosen = start.abs() <= start.abs().kthvalue(4, keepdim=True).values
    theirs = torch.optim.AdamW([oracle := start.clone().requires_grad_()], **RATES)
    for grad in grads:
        oracle.grad = grad * chosen
        for param in params.values():
            param.grad = grad.to(device, copy=True)
        theirs.step()
        ours.step()
    expected = oracle.detach().where(chosen, start) if compared == "selected" else oracle.detach()
    torch.testing.assert_close(params[compared].detach().cpu(), expected, rtol=1e-9, atol=1e-12)


def test_half_precision_weights_outside_the_selection_keep_their_bits():
    start = randn(4, 16, dtype=torch.bfloat16)
    matrix, vector = start.clone().requires_grad_(), start[0].clone().requires_grad_()
    optimizer = NanoAdam(
        [matrix, vector], 1.0, weight_decay=0.5, k_init=0.25, decay_selected_only=True, backend="torch"
    )
    matrix.grad, vector.grad = torch.zeros_like(matrix), torch.zeros_like(vector)
    optimizer.step()
    smallest = start.view(-1).abs().argsort(stable=True)[:16]
    assert torch.equal(matrix.view(-1), start.view(-1).index_put((smallest,), start.view(-1)[smallest] / 2))
    assert torch.equal(vector, start[0] / 2)  # dense, so all of it is trained
