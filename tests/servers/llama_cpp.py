"""Fine-tunes SmolLM2-135M, exports it, and has llama.cpp measure the perplexities. `scripts/llama_cpp.sh` runs this."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import memopt_integrations.hf  # noqa: F401
from gguf_files import write_adapter, write_model
from memopt_integrations import deltas

MODEL, STEPS, LENGTH, CHUNKS = "HuggingFaceTB/SmolLM2-135M", 20, 256, 8


def fine_tune(folder):
    """Train at the default density, which gives the layers different numbers of columns."""
    tokenizer, model = (
        AutoTokenizer.from_pretrained(MODEL),
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
    )
    tokenizer.pad_token = tokenizer.eos_token
    text = "\n\n".join(dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n")))
    ids = tokenizer(text, verbose=False)["input_ids"]
    rows = [ids[start : start + LENGTH] for start in range(0, 2 * STEPS * LENGTH, LENGTH)]
    (folder / "held_out.txt").write_text(tokenizer.decode([token for row in rows[1::2] for token in row]))
    options = {"optim": "column_adafactor", "optim_args": "layers=linear,save=changes", "learning_rate": 2e-4}
    args = TrainingArguments(
        folder, max_steps=STEPS, per_device_train_batch_size=1, use_cpu=True, report_to=[], disable_tqdm=True, **options
    )
    trainer = Trainer(
        model, args, train_dataset=[{"input_ids": row, "labels": row} for row in rows[::2]], processing_class=tokenizer
    )
    trainer.save_model(folder / "base")
    trainer.train()
    trainer.save_model(folder / "tuned")
    return folder / f"checkpoint-{STEPS}"


def perplexity(folder, model, *options):
    command = ["llama-perplexity", "-m", folder / f"{model}.gguf", "-f", folder / "held_out.txt", "-c", LENGTH]
    command = list(map(str, [*command, "--chunks", CHUNKS, *options]))
    output = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ).stdout
    found = re.search(r"Final estimate: PPL = ([\d.]+)", output)
    return float(found.group(1)) if found else sys.exit(output)


def main(folder):
    checkpoint, found = fine_tune(folder), {}
    sizes = [sum(path.stat().st_size for path in each.iterdir()) for each in (checkpoint, folder / "tuned")]
    print(f"The checkpoint takes {sizes[0] / 2**20:.1f} MiB, {sizes[0] / sizes[1]:.1%} of the model's folder.")
    for name in ("base", "tuned"):
        write_model(folder / name, folder / f"{name}.gguf")
        found[name] = perplexity(folder, name)
    for name, rank in (("adapter", None), ("adapter of rank 16", 16)):
        print(deltas.export_peft(folder / "base", checkpoint, folder / name, rank=rank))
        write_adapter(folder / "base", folder / name, folder / "adapter.gguf")
        found[name] = perplexity(folder, "base", "--lora", folder / "adapter.gguf")
    print("Perplexity in llama.cpp:", found)
    assert found["tuned"] < 0.95 * found["base"], "the fine-tune has learnt too little to tell the two apart"
    assert abs(found["adapter"] / found["tuned"] - 1) < 0.01


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
