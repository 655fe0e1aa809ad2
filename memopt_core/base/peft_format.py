"""Writing a LoRA adapter in peft's format."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from memopt_core._compat import class_name
from memopt_core.base.files import ADAPTER_FILE

PEFT_PREFIX, ADAPTER_CONFIG = "base_model.model.", "adapter_config.json"
VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the only values that its `max_lora_rank` takes


def vllm_advice(rank: int) -> str:
    enough = next((each for each in VLLM_RANKS if each >= rank), None)
    return f"vLLM needs --max-lora-rank {enough}." if enough else f"vLLM takes no rank above {VLLM_RANKS[-1]}."


class AdapterWriter:
    """Collects a model's adapter and writes it.

    Zeros pad all layers to one rank, and alpha equals it, since servers disagree on the scale of any other adapter.
    """

    def __init__(self, model: nn.Module, base: str | None, rank: int) -> None:
        self._model, self._rank, kind = model, rank, type(model)
        self._tensors: dict[str, Tensor] = {}
        self.config: dict[str, Any] = {
            "r": rank,
            "base_model_name_or_path": base,
            # peft's other task types add their own guesses to `modules_to_save`.
            "task_type": "CAUSAL_LM" if kind.__name__.endswith(("ForCausalLM", "LMHeadModel")) else None,
            "auto_mapping": {"base_model_class": kind.__name__, "parent_library": kind.__module__},
            "inference_mode": True,
        }

    def add(self, name: str, tensor: Tensor) -> None:
        self._keep(PEFT_PREFIX + name, tensor)

    def add_lora(self, name: str, down: Tensor, up: Tensor) -> None:
        """Add a layer's change `up @ down`, which has a row for each output and a column for each input."""
        layer, padding = self._model.get_submodule(name), self._rank - len(down)
        form = "{}.lora_embedding_{}" if type(layer) is nn.Embedding else "{}.lora_{}.weight"
        self.add(form.format(name, "A"), functional.pad(down, (0, 0, 0, padding)))
        self.add(form.format(name, "B"), functional.pad(up, (0, padding)))
        self.config |= {"peft_type": "LORA", "lora_alpha": self._rank}
        self.config |= {"fan_in_fan_out": True} if class_name(layer) == "Conv1D" else {}

    def write(self, folder: Path, wrapped: list[str], whole: list[str], **metadata: str) -> None:
        """Write the files, given the layers that peft must wrap and those that the adapter holds whole."""
        self._save(folder / ADAPTER_FILE, {"format": "pt", **metadata})
        config = self.config | {"target_modules": wrapped, "modules_to_save": whole or None}
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))

    def _keep(self, key: str, tensor: Tensor) -> None:
        self._tensors[key] = tensor.to("cpu", copy=True).contiguous()  # a copy, since safetensors refuses tied weights

    def _save(self, path: Path, metadata: dict[str, str]) -> None:
        from safetensors.torch import save_file

        save_file(self._tensors, path, metadata)
