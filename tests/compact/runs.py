import torch
from torch.utils._python_dispatch import TorchDispatchMode

import models
from memopt_core import create_optimizer

OPTIONS = {"lr": 1e-2, "k_init": 0.15, "block_size": 64, "mask_interval": 3, "weight_decay": 0.1, "eps": 1e-4}


def nanoadam(model, compact=True, **options):
    return create_optimizer("nanoadam", model, compact_grads=compact, **OPTIONS | options)


def column_adam(model, compact=True, **options):
    """Takes NanoAdam's options, as far as they apply."""
    own = {"lr": 2e-3, "density": options.get("k_init", 0.2), "interval": 3, "weight_decay": 0.1, "eps": 1e-4}
    return create_optimizer("column_adam", model, compact_grads=compact, backend=options.get("backend", "auto"), **own)


def column_adafactor(model, compact=True, **options):
    own = {"lr": 2e-3, "rank": 3, "weight_decay": 0.1, "eps": 1e-4, "backend": options.get("backend", "auto")}
    return create_optimizer("column_adafactor", model, compact_grads=compact, **own)


BUILDERS = [nanoadam, column_adam, column_adafactor]


def model_loss(model, seed):
    return model(**models.batch(seed))["loss"]


def run(model, optimizer, loss=model_loss, steps=4):
    """Two micro-batches a step, clipped, across a new selection."""
    torch.manual_seed(1)
    norms = []
    for step in range(steps):
        for micro_batch in range(2):
            loss(model, 2 * step + micro_batch).backward()
        norms.append(optimizer.clip_grad_norm_(0.1))
        optimizer.step()
        model.zero_grad()
    return dict(model.named_parameters()), torch.stack(norms)


def assert_compact_equals_dense(make, loss=model_loss, builders=BUILDERS, **options):
    for build in builders:
        results = []
        for compact in (True, False):
            model = models.seeded(make)
            results.append(run(model, build(model, compact, **options), loss))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5, msg=lambda text, build=build: f"{build}: {text}")


class NewShapes(TorchDispatchMode):
    """The shapes of all tensors that operations create."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if type(result) is torch.Tensor and not function.is_view:
            self.shapes.add(tuple(result.shape))
        return result
