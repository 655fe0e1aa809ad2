"""An ordinary Accelerate script that fine-tunes a causal model. The lines marked `memopt` are all that it adds.

accelerate launch examples/accelerate_lm.py --optim local_adamw --lr 1e-4
"""

import argparse
import math
import shutil
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import common
from memopt_integrations.accelerate import MemoptCallback


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; otherwise Python's language reference")
    parser.add_argument("--output", type=Path, default=Path("runs/accelerate_lm"), help="a run found here is resumed")
    parser.add_argument("--lr", type=float, default=2e-4)
    for flag, default in {
        "steps": 40,
        "batch-size": 2,
        "accumulation": 2,
        "max-length": 128,
        "save-every": 20,
        "held-out": 8,
    }.items():
        parser.add_argument(f"--{flag}", type=common.positive, default=default)
    MemoptCallback.add_arguments(parser)  # memopt
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    accelerator = Accelerator(gradient_accumulation_steps=args.accumulation)
    accelerator.print(f"Training on {accelerator.num_processes} process(es)")
    set_seed(0)
    text = common.corpus(args)
    train, held_out = map(torch.tensor, common.split_sequences(text, common.load_pretrained(AutoTokenizer, args), args))
    model = common.load_pretrained(AutoModelForCausalLM, args)
    common.check_length(model, args)

    memopt, warmup = MemoptCallback(accelerator), args.steps // 10  # memopt
    optimizer = memopt.create_optimizer(  # memopt
        args.optim, model, args.optim_args, lr=args.lr, total_steps=args.steps, warmup_steps=warmup
    )
    scheduler = get_linear_schedule_with_warmup(optimizer, warmup, args.steps)
    model, optimizer = accelerator.prepare(model, optimizer)
    accelerator.register_for_checkpointing(scheduler)
    with accelerator.main_process_first():
        checkpoint = common.checkpoint_to_resume(args, text, last_written="whole")
    if checkpoint is not None:
        accelerator.load_state(str(checkpoint))
        accelerator.print(f"Resuming from {checkpoint}")

    for step in range(common.step_of(checkpoint) + 1 if checkpoint else 1, args.steps + 1):
        generator = torch.Generator().manual_seed(step * accelerator.num_processes + accelerator.process_index)
        model.train()
        for rows in torch.randint(len(train), (args.accumulation, args.batch_size), generator=generator):
            with accelerator.accumulate(model):
                ids = train[rows].to(accelerator.device)
                loss = model(input_ids=ids, labels=ids).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        scheduler.step()
        accelerator.print(f"step {step}: loss {loss.item():.3f}")
        if step % args.save_every == 0:
            folder = Path(accelerator.save_state(str(args.output / f"checkpoint-{step}")))
            accelerator.wait_for_everyone()
            if accelerator.is_main_process:
                (folder / "whole").touch()
                shutil.rmtree(args.output / f"checkpoint-{step - 2 * args.save_every}", ignore_errors=True)

    with memopt.averaged(), torch.no_grad():  # memopt: matters only in the middle of a local round
        ids = held_out.to(accelerator.device)
        accelerator.print(f"Held-out perplexity: {math.exp(model.eval()(input_ids=ids, labels=ids).loss):.2f}")
    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(args.output)
    accelerator.end_training()


if __name__ == "__main__":
    main()
