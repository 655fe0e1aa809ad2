"""Data and models for the image-classification example."""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor, nn
from torch.utils.data import Dataset, Subset, TensorDataset

HELD_OUT_SHARE = 0.2
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class ImageFolder(Dataset):
    """One subfolder for each class. Images are scaled and cropped to a square."""

    def __init__(self, root: Path, size: int) -> None:
        if not root.is_dir():
            sys.exit(f"error: {root} is not a folder.")
        suffixes, self.size = Image.registered_extensions(), size
        found = (path for path in sorted(root.glob("*/**/*")) if path.suffix.lower() in suffixes)
        self.paths = [
            path for path in found if not any(part.startswith((".", "__")) for part in path.relative_to(root).parts)
        ]
        names = [path.relative_to(root).parts[0] for path in self.paths]
        self.classes = {name: index for index, name in enumerate(sorted(set(names)))}
        self.labels = [self.classes[name] for name in names]
        if len(self.classes) < 2:
            sys.exit(f"error: {root} needs a subfolder of images for each of at least two classes.")

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        try:
            with Image.open(self.paths[index]) as image:
                square = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (self.size, self.size))
        except (OSError, UnidentifiedImageError) as error:
            sys.exit(f"error: cannot read {self.paths[index]}: {error}")
        return torch.from_numpy(np.array(square)).permute(2, 0, 1) / 255, self.labels[index]


def load_data(args: argparse.Namespace) -> tuple[Dataset, Dataset, int]:
    """Training images, held-out images, and the number of classes. Pixels run from 0 to 1."""
    if args.data is None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        pixels = torch.tensor(digits.images / 16, dtype=torch.float32)[:, None].expand(-1, 3, -1, -1)
        pixels = nn.functional.interpolate(pixels, args.image_size, mode="bilinear")
        data, classes = TensorDataset(pixels, torch.tensor(digits.target)), 10
    else:
        data = ImageFolder(args.data, args.image_size)
        classes = len(data.classes)
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0)).tolist()
    held_out = max(1, round(len(data) * HELD_OUT_SHARE))
    return Subset(data, order[held_out:]), Subset(data, order[:held_out]), classes


class Classifier(nn.Module):
    """Any of the three kinds of model, from pixels to logits."""

    def __init__(self, name: str | None, classes: int) -> None:
        super().__init__()
        mean, deviation = IMAGENET
        if name is None:
            widths = ((3, 16, 1), (16, 32, 2), (32, 32, 1))
            blocks = [
                (nn.Conv2d(a, b, 3, stride, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU()) for a, b, stride in widths
            ]
            head = (nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, classes))
            self.network = nn.Sequential(*(layer for block in blocks for layer in block), *head)
        elif name.startswith("timm/"):
            import timm

            self.network = timm.create_model(f"hf_hub:{name}", pretrained=True, num_classes=classes)
            mean, deviation = self.network.pretrained_cfg["mean"], self.network.pretrained_cfg["std"]
        else:
            from transformers import AutoModelForImageClassification, ImageProcessingMixin

            self.network = AutoModelForImageClassification.from_pretrained(
                name, num_labels=classes, ignore_mismatched_sizes=True
            )
            settings = ImageProcessingMixin.get_image_processor_dict(name)[0]
            mean, deviation = settings.get("image_mean", mean), settings.get("image_std", deviation)
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("deviation", torch.tensor(deviation).view(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.network((pixels - self.mean) / self.deviation)
        return getattr(output, "logits", output)
