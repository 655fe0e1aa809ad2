"""Runs one of docs/launchers.md's recipes in the real launcher, on a tiny Llama. `scripts/launchers.sh` runs this."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

PAGE = Path(__file__).parents[2] / "docs" / "launchers.md"
TOKENIZER, WIDTH, COLUMNS = "HuggingFaceTB/SmolLM2-135M-Instruct", 160, 16
# What a short run on a CPU adds to each recipe. Only ms-swift has bf16 without a GPU.
SHORT = {"max_steps": 4, "save_steps": 2}
ADDED = {
    "llamafactory-cli": {"use_cpu": True, "report_to": "none", "pure_bf16": False},
    "swift": {"use_cpu": True, "report_to": "none", "model_type": "llama", "template": "chatml", "add_version": False},
    "axolotl": {"dataset_num_proc": 1, "bf16": False, "fp16": False},
}
TAGS = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}


def write_inputs(folder):
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.save_pretrained(folder / "model")
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).bfloat16().save_pretrained(folder / "model")
    turns = [(("user", f"What follows {number}?"), ("assistant", f"{number + 1} does.")) for number in range(64)]
    chats = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    (folder / "chats.json").write_text(json.dumps(chats))
    described = {"file_name": "chats.json", "formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": TAGS}
    (folder / "dataset_info.json").write_text(json.dumps({"chats": described}))


def launch(program, folder, **changes):
    """Run the recipe's command, and return what it printed."""
    recipe = re.search(rf"```yaml\n# ({program} .*?)\n(.*?)```", PAGE.read_text(), re.DOTALL)
    settings = yaml.safe_load(recipe[2].replace("MODEL", str(folder / "model"))) | SHORT | ADDED[program] | changes
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    environment = os.environ | {"DO_NOT_TRACK": "1", "AXOLOTL_DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(recipe[1].split(), cwd=folder, env=environment, text=True, check=False, **streams)
    assert done.returncode == 0, done.stdout
    return done.stdout


def weights(folder):
    return load_file(folder / "model.safetensors")


def main(program):
    key = "optimizer" if program == "axolotl" else "optim"
    for name, columns, changes in (
        ("stream_adafactor", WIDTH, {}),
        ("column_adafactor", COLUMNS, {key: "column_adafactor", "optim_args": "density=0.1"}),
    ):
        with tempfile.TemporaryDirectory() as place:
            write_inputs(folder := Path(place))
            printed = launch(program, folder, **changes)
            assert len(re.findall(rf"{name}: [\d,]+ ", printed)) == 1, printed
            base, tuned = weights(folder / "model"), weights(folder / "tuned" / "checkpoint-4")
            query = "model.layers.0.self_attn.q_proj.weight"
            assert tuned[query].dtype == (torch.bfloat16 if program == "swift" else torch.float32)
            assert ("saved in bf16 but loaded in fp32" in printed) == (program != "swift"), printed
            assert (base[query] != tuned[query]).any(0).sum() == columns

            launch(program, folder, resume_from_checkpoint="tuned/checkpoint-2", output_dir="resumed", **changes)
            torch.testing.assert_close(weights(folder / "resumed" / "checkpoint-4"), tuned, rtol=0, atol=0)

            printed = launch(program, folder, learning_rate=0.1, max_steps=1, output_dir="wrecked", **changes)
            assert printed.count("is too high for") == 1, printed
        print(f"{program}, {name}: trained {columns} of {WIDTH} columns, resumed exactly, and showed our messages.")


if __name__ == "__main__":
    main(sys.argv[1])
