"""Fine-tune a causal language model on a text file with a stock Trainer."""

import math
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, Trainer, set_seed

import common


def main() -> None:
    parser = common.new_parser(
        __doc__, model="distilbert/distilgpt2", output=Path("runs/finetune_lm"), lr=2e-4,
        warmup_steps=3, max_grad_norm=1.0, batch_size=4, max_length=128, save_every=20,
    )  # fmt: skip
    parser.add_argument("--text", type=Path, help="a UTF-8 file; otherwise Python's language reference")
    parser.add_argument("--steps", type=common.positive, default=40, help="optimizer steps")
    parser.add_argument("--held-out", type=common.positive, default=24, help="most sequences to evaluate on")
    parser.add_argument(
        "--load-in-4bit", action="store_true", default=None, help="train over NF4 weights; needs bitsandbytes"
    )
    args = parser.parse_args()
    if args.load_in_4bit and not args.optim.endswith("_adafactor"):
        common.fail("--load-in-4bit needs --optim stream_adafactor or column_adafactor.")
    text = common.corpus(args)

    set_seed(args.seed)
    tokenizer = common.load_pretrained(AutoTokenizer, args)
    splits = common.split_sequences(text, tokenizer, args)
    train, held_out = ([{"input_ids": ids, "labels": ids} for ids in split] for split in splits)
    checkpoint = common.checkpoint_to_resume(args, text)

    nf4 = (
        {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
        if args.load_in_4bit
        else {}
    )
    model = common.load_pretrained(AutoModelForCausalLM, args, **nf4)
    common.check_length(model, args)
    trainer = Trainer(
        model,
        common.training_arguments(args, max_steps=args.steps, logging_steps=10, prediction_loss_only=True),
        train_dataset=train,
        eval_dataset=held_out,
    )
    tokenizer.save_pretrained(args.output)
    common.train_and_report(
        trainer, checkpoint, "Held-out perplexity", lambda: f"{math.exp(trainer.evaluate()['eval_loss']):.2f}"
    )


if __name__ == "__main__":
    main()
