"""Fine-tune a causal language model on a text file with a stock Trainer."""

import math
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, set_seed

import common

HELD_OUT_SHARE = 0.1


def main() -> None:
    parser = common.new_parser(
        __doc__, model="distilbert/distilgpt2", output=Path("runs/finetune_lm"), lr=3e-3, warmup_steps=3,
        max_grad_norm=1.0, batch_size=4, max_length=128, save_every=20,
    )  # fmt: skip
    parser.add_argument("--text", type=Path, help="a UTF-8 file; otherwise Python's language reference")
    parser.add_argument("--steps", type=common.positive, default=40, help="optimizer steps")
    parser.add_argument("--held-out", type=common.positive, default=24, help="most sequences to evaluate on")
    args = parser.parse_args()
    # The reference repeats some topics inside others, which would leak into the held-out part.
    paragraphs = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n"))
    text = common.read_text(args.text) if args.text else "\n\n".join(paragraphs)

    set_seed(args.seed)
    tokenizer = common.load_pretrained(AutoTokenizer, args)
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    starts = range(0, len(ids) - args.max_length + 1, args.max_length)
    pieces = [ids[start : start + args.max_length] for start in starts]
    sequences = [{"input_ids": piece, "labels": piece} for piece in pieces]
    if len(sequences) < 2:
        common.fail(f"{args.text} has {len(ids)} tokens, but needs {2 * args.max_length}. Lower --max-length.")
    held_out = min(args.held_out, math.ceil(len(sequences) * HELD_OUT_SHARE))
    checkpoint = common.checkpoint_to_resume(args, text)

    model = common.load_pretrained(AutoModelForCausalLM, args)
    common.check_length(model, args)
    trainer = Trainer(
        model,
        common.training_arguments(args, max_steps=args.steps, logging_steps=10, prediction_loss_only=True),
        train_dataset=sequences[:-held_out],
        eval_dataset=sequences[-held_out:],
    )
    tokenizer.save_pretrained(args.output)
    common.train_and_report(
        trainer, checkpoint, "Held-out perplexity", lambda: f"{math.exp(trainer.evaluate()['eval_loss']):.2f}"
    )


if __name__ == "__main__":
    main()
