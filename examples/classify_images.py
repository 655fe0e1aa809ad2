"""Image classification with DDP or local training, by the recipe of Gu and others (arXiv 2310.14423).

Run it with `python`, or with `torchrun --nproc-per-node N`. By default it trains a small network on
scikit-learn's digits. A run found in `--output` is resumed.
"""

import argparse
import functools
import gc
import os
import shutil
import sys
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, default_collate

from images import Classifier, load_data
from memopt_core import LocalOptimizer, RetryingScaler, reestimate_batchnorm, wrap_ddp
from memopt_core.distributed.averaging import average_, rank, world_size
from traffic import bytes_sent

MOMENTS = {"sgd": ["momentum_buffer"], "adamw": ["exp_avg", "exp_avg_sq"]}
BATCHNORM_BATCHES = 20


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, help="a folder with a subfolder of images for each class")
    add("--model", help="a Transformers model's name or folder, or timm/NAME")
    add("--image-size", type=int, help="8 for the small network, otherwise 224")
    add("--output", type=Path, default=Path("runs/classify_images"), help="for checkpoints and the final model")
    add("--optimizer", default="local_adamw", choices=["sgd", "adamw", "local_sgd", "local_adamw"], help="the method")
    add("--lr", type=float, default=0.01, help="peak rate of the cosine schedule")
    add("--weight-decay", type=float, default=1e-3, help="not applied to biases and norms")
    add("--steps", type=int, default=300, help="optimizer steps")
    add("--warmup-steps", type=int, default=20, help="steps of linear warm-up")
    add("--batch-size", type=int, default=16, help="per worker and micro-batch")
    add("--accumulation", type=int, default=2, help="micro-batches in a step")
    add("--clip", type=float, default=5.0, help="largest gradient norm")
    add("--mixup", type=float, default=0.2, help="parameter of the Beta distribution; 0 for none")
    add("--fp16", action="store_true", help="autocast, with a loss scaler that retries")
    add("--alpha", type=float, default=0.015, help="a round lasts (alpha / lr) ** 2 steps; 0 for a constant H")
    add("--h", type=int, default=4, help="the constant H, and the shortest round under the rule")
    add("--average-moments", action="store_true", help="average the optimizer's moments too")
    add("--save-every", type=int, default=100, help="steps between evaluations and checkpoints")
    add("--timeout", type=float, default=600, help="seconds to wait for another worker")
    add("--seed", type=int, default=0, help="for the weights and the batches")
    args = parser.parse_args()
    args.image_size = args.image_size or (224 if args.model else 8)
    return args


def new_optimizer(model: nn.Module, args: argparse.Namespace) -> torch.optim.Optimizer:
    groups = [
        {"params": [param for param in model.parameters() if (param.dim() > 1) == decays], "weight_decay": decay}
        for decays, decay in ((True, args.weight_decay), (False, 0.0))
    ]
    kind = args.optimizer.removeprefix("local_")
    inner = torch.optim.SGD(groups, args.lr, momentum=0.9) if kind == "sgd" else torch.optim.AdamW(groups, args.lr)
    if kind == args.optimizer:
        return inner
    rounds = {"alpha": args.alpha, "min_h": args.h, "init_h": args.h}
    fields = MOMENTS[kind] if args.average_moments else None
    return LocalOptimizer(inner, args.warmup_steps, args.steps, **rounds, optim_fields_to_average=fields)


class Run:
    def __init__(self, args: argparse.Namespace, device: torch.device) -> None:
        self.args, self.device = args, device
        self.train_data, self.held_out, classes = load_data(args)
        torch.manual_seed(args.seed)
        self.model = Classifier(args.model, classes).to(device)
        self.optimizer, self.scaler = new_optimizer(self.model, args), RetryingScaler(2.0**16 if args.fp16 else 1.0)
        self.local = isinstance(self.optimizer, LocalOptimizer)
        if self.local:
            self.optimizer.attach(self.model)
        self.wrapped = wrap_ddp(self.model, self.optimizer) if world_size() > 1 else self.model
        self.step, self.sent = 0, 0

    def batch(self, data: Dataset, generator: np.random.Generator) -> tuple[Tensor, Tensor]:
        pixels, labels = default_collate(
            [data[index] for index in generator.integers(len(data), size=self.args.batch_size)]
        )
        return pixels.to(self.device), labels.to(self.device)

    def backward(self, scale: float) -> None:
        """All randomness follows from the step and the rank, so a retry or a resume sees the same batches."""
        args, generator = self.args, np.random.default_rng([self.args.seed, self.step, rank()])
        torch.manual_seed(generator.integers(2**62))
        for remaining in reversed(range(args.accumulation)):
            pixels, labels = self.batch(self.train_data, generator)
            share = generator.beta(args.mixup, args.mixup) if args.mixup else 1.0
            with self.wrapped.no_sync() if remaining and world_size() > 1 else nullcontext():
                with torch.autocast(self.device.type, torch.float16, enabled=args.fp16):
                    loss_on = functools.partial(
                        nn.functional.cross_entropy, self.wrapped(pixels.lerp(pixels.roll(1, 0), 1 - share))
                    )
                    loss = share * loss_on(labels) + (1 - share) * loss_on(labels.roll(1))
                (loss * (scale / args.accumulation)).backward()

    def take_step(self) -> None:
        args, before = self.args, bytes_sent()
        progress = max(0, self.step - args.warmup_steps) / max(1, args.steps - args.warmup_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = float(
                args.lr * min(1, (self.step + 1) / max(1, args.warmup_steps)) * (1 + np.cos(np.pi * progress)) / 2
            )
        self.model.train()
        if not self.scaler.accumulate(self.optimizer, self.backward):
            print(f"Step {self.step} has no finite gradient on worker {rank()}, and changes nothing there.")
        self.grad_norm = nn.utils.clip_grad_norm_(self.model.parameters(), args.clip)
        self.local_steps = self.optimizer.get_local_step() if self.local else 1
        self.optimizer.step()
        self.step, self.sent = self.step + 1, self.sent + bytes_sent() - before

    @torch.no_grad()
    def accuracy(self) -> list[float]:
        """Top-1 and top-5. Each worker takes its share of the held-out images."""
        if self.local:
            generator = np.random.default_rng([self.args.seed, rank()])
            reestimate_batchnorm(
                self.model, (self.batch(self.train_data, generator)[0] for _ in range(BATCHNORM_BATCHES))
            )
        self.model.eval()
        hits = torch.zeros(2, device=self.device)
        for pixels, labels in DataLoader(self.held_out, 64, sampler=range(rank(), len(self.held_out), world_size())):
            logits = self.model(pixels.to(self.device))
            found = logits.topk(min(5, logits.shape[1])).indices == labels[:, None].to(self.device)
            hits += torch.stack([found[:, 0].sum(), found.sum()])
        average_([hits])
        return (hits * world_size() / len(self.held_out)).tolist()

    def report(self) -> str:
        top1, top5 = self.accuracy()
        norms = {"gradient": self.grad_norm, "weights": nn.utils.get_total_norm(self.model.parameters())}
        for name in MOMENTS[self.args.optimizer.removeprefix("local_")]:
            moments = [state[name] for state in self.optimizer.state.values() if state]
            norms |= {f"{name} L{order}": nn.utils.get_total_norm(moments, order) for order in (1, 2)}
        figures = ", ".join(f"{name} {norm:.3g}" for name, norm in norms.items())
        accuracy = f"top-1 {top1:.2%}, top-5 {top5:.2%}"
        return f"step {self.step}: {accuracy}, H {self.local_steps}, sent {self.sent} bytes; {figures}"

    def settings(self) -> dict[str, str]:
        return {
            name: str(value)
            for name, value in vars(self.args).items()
            if name not in ("output", "timeout", "save_every")
        }

    def save(self) -> None:
        """`model.pt` is written last, so a folder that has it is whole."""
        folder = self.args.output / f"step-{self.step}"
        folder.mkdir(parents=True, exist_ok=True)
        own = {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict(), "sent": self.sent}
        torch.save(own, folder / f"worker-{rank()}.pt")
        if world_size() > 1:
            dist.barrier()
        if rank() == 0:
            common = {"model": self.model.state_dict(), "settings": self.settings(), "workers": world_size()}
            torch.save(common, folder / "model.partial")
            (folder / "model.partial").rename(folder / "model.pt")
            for older in set(self.args.output.glob("step-*")) - {folder}:
                shutil.rmtree(older)

    def resume(self) -> None:
        steps = [int(path.parent.name.removeprefix("step-")) for path in self.args.output.glob("step-*/model.pt")]
        if not steps:
            return
        self.step, folder = max(steps), self.args.output / f"step-{max(steps)}"
        load: Any = functools.partial(torch.load, map_location="cpu", weights_only=True)
        common = load(folder / "model.pt")
        if changed := [name for name, value in self.settings().items() if common["settings"].get(name) != value]:
            sys.exit(f"error: {self.args.output} holds a run with another {', '.join(changed)}. Choose a new --output.")
        own = load(folder / f"worker-{rank() % common['workers']}.pt")
        self.model.load_state_dict(common["model"])
        self.optimizer.load_state_dict(own["optimizer"])
        self.scaler.load_state_dict(own["scaler"])
        self.sent = own["sent"]
        print(f"Worker {rank()} resumes from {folder}, at step {self.step} of {self.args.steps}.", flush=True)


def main() -> None:
    args = parse_arguments()
    device = (
        torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if torch.cuda.is_available() else torch.device("cpu")
    )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(seconds=args.timeout))
    run = Run(args, device)
    run.resume()
    while run.step < args.steps:
        run.take_step()
        if run.step % args.save_every == 0 or run.step == args.steps:
            with run.optimizer.averaged() if run.local else nullcontext():
                report = run.report()
                run.save()
            if rank() == 0:
                print(report, flush=True)
    if dist.is_initialized():
        del run  # if DDP outlives its group, freeing it can deadlock with gloo's threads
        gc.collect()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
