import os
import re
import signal
import subprocess
import sys

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from processes import free_port, run_script
from support import ROOT, assert_identical, exhaustive, python

IMAGES = ROOT / "examples" / "classify_images.py"


def top1(output):
    return float(re.findall(r"top-1 ([\d.]+)%", output)[-1])


@pytest.mark.parametrize(("processes", "by_launcher"), [(1, False), (2, False), exhaustive(2, True)])
def test_accelerate_launch_trains_and_resumes(processes, by_launcher, model_folder, text_file, tmp_path):
    optim = ["nanoadam"] if processes == 1 else ["local_adamw", "--optim-args", "init_h=4"]
    script = [ROOT / "examples" / "accelerate_lm.py", "--model", model_folder, "--text", text_file, "--optim", *optim]
    script += ["--output", tmp_path / "out", "--max-length", 8, "--steps", 10, "--save-every", 6, "--lr", 0.02]
    env = {"GLOO_SOCKET_IFNAME": "lo", "ACCELERATE_USE_CPU": "true"}

    def launch(forked):
        if forked:
            output = run_script(*script, processes=processes, env=env)
        else:
            flags = ["--multi_gpu", "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
            output = python("-m", "accelerate.commands.launch", "--num_processes", processes, *flags, *script, env=env)
        assert f"Training on {processes} process" in output
        return output, load_file(tmp_path / "out" / "model.safetensors")

    # The launcher and each of its workers import everything anew, so it starts only one of the runs.
    (first, weights), (second, resumed_weights) = launch(forked=not by_launcher), launch(forked=True)
    losses = [float(loss) for loss in re.findall(r"step \d+: loss ([\d.]+)", first)]
    assert losses[-1] < losses[0]
    assert "checkpoint-6" in second
    assert_identical(resumed_weights, weights)


def test_a_killed_worker_stops_the_other_and_the_job_resumes(tmp_path):
    flags = ["--steps", "100", "--save-every", "25", "--timeout", "120", "--output"]
    meeting = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    survivor, victim = (
        subprocess.Popen(
            [sys.executable, IMAGES, *flags, tmp_path / "broken"], env=os.environ | meeting | {"RANK": rank},
            stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True,
        )
        for rank in "01"
    )  # fmt: skip
    with survivor, victim:
        try:
            assert survivor.stdout.readline().startswith("step 25")
            victim.send_signal(signal.SIGKILL)
            assert survivor.wait(timeout=120) != 0
        finally:
            survivor.kill(), victim.kill()
    assert "resumes from" in run_script(IMAGES, *flags, tmp_path / "broken", processes=2)
    assert top1(run_script(IMAGES, *flags, tmp_path / "unbroken", processes=2)) > 95
    resumed, unbroken = (
        torch.load(tmp_path / run / "step-100" / "model.pt")["model"] for run in ("broken", "unbroken")
    )
    assert_identical(
        *({name: value for name, value in saved.items() if "tracked" not in name} for saved in (resumed, unbroken))
    )


def test_an_image_folder_and_a_transformers_model(tmp_path):
    for colour in ("red", "blue"):
        (tmp_path / "images" / colour).mkdir(parents=True)
        (tmp_path / "images" / colour / "._hidden.png").write_text("not an image")
        for index in range(10):
            Image.new("RGB", (20 + index, 24), colour).save(
                tmp_path / "images" / colour / f"{index}.{'png' if index % 2 else 'JPG'}"
            )
    config = transformers.ViTConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, image_size=16, patch_size=8
    )
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "preprocessor_config.json").write_text('{"image_mean": [0.5, 0.5, 0.5]}')
    flags = [
        "--data",
        "images",
        "--model",
        "model",
        "--image-size",
        16,
        "--optimizer",
        "local_sgd",
        "--lr",
        0.1,
        "--fp16",
    ]
    assert top1(run_script(IMAGES, *flags, "--steps", 30, "--warmup-steps", 2, cwd=tmp_path)) == 100
