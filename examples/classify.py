"""Fine-tune a text classifier on a CSV, TSV or JSON Lines file with a stock Trainer."""

import argparse
import math
import random
from pathlib import Path
from typing import Any

from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, set_seed

import common
from tables import read_labelled

Examples = list[tuple[str, str]]


def read_splits(args: argparse.Namespace) -> tuple[Examples, Examples]:
    train = read_labelled(args.train, args.text_column, args.label_column)
    if len({label for _, label in train}) < 2:
        common.fail(f"{args.train} needs at least two different labels in {args.label_column!r}.")
    if args.test is None:
        random.Random(args.seed).shuffle(train)  # files are often sorted by class
        held_out = math.ceil(len(train) * common.HELD_OUT_SHARE)
        return train[held_out:], train[:held_out]
    test = read_labelled(args.test, args.text_column, args.label_column)
    if unseen := {label for _, label in test} - {label for _, label in train}:
        common.fail(f"{args.test} has the label {min(unseen)!r}, which {args.train} lacks.")
    return train, test


def accuracy(prediction: Any) -> dict[str, float]:
    return {"accuracy": float((prediction.predictions == prediction.label_ids).mean())}


def main() -> None:
    parser = common.new_parser(
        __doc__, model="sentence-transformers/all-MiniLM-L6-v2", output=Path("runs/classify"), lr=3e-4,
        warmup_steps=20, max_grad_norm=0.0, batch_size=32, max_length=32, save_every=100,
    )  # fmt: skip
    parser.add_argument("train", type=Path, help="a .csv, .tsv or .jsonl file")
    parser.add_argument("--test", type=Path, help="a file to evaluate on; otherwise a tenth is held out")
    parser.add_argument("--text-column", default="text", help="the column that holds the text")
    parser.add_argument("--label-column", default="label", help="the column that holds the class")
    parser.add_argument("--epochs", type=common.positive, default=1, help="passes over the training rows")
    args = parser.parse_args()
    train, test = read_splits(args)
    labels = {label: index for index, label in enumerate(sorted({label for _, label in train + test}))}
    print(f"{len(train)} training rows, {len(test)} held out, {len(labels)} classes")
    checkpoint = common.checkpoint_to_resume(args, (train, test))

    set_seed(args.seed)
    tokenizer = common.load_pretrained(AutoTokenizer, args)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    model = common.load_pretrained(
        AutoModelForSequenceClassification, args, id2label=dict(enumerate(labels)), label2id=labels,
        pad_token_id=tokenizer.pad_token_id, problem_type="single_label_classification", ignore_mismatched_sizes=True,
    )  # fmt: skip
    common.check_length(model, args)

    def encoded(examples: Examples) -> list[dict[str, Any]]:
        limit = {"truncation": True, "max_length": args.max_length}
        return [{**tokenizer(text, **limit), "labels": labels[label]} for text, label in examples]

    arguments = common.training_arguments(args, logging_steps=50)
    arguments.max_steps = args.epochs * math.ceil(len(train) / (arguments.train_batch_size * arguments.world_size))
    trainer = Trainer(
        model,
        arguments,
        train_dataset=encoded(train),
        eval_dataset=encoded(test),
        processing_class=tokenizer,
        compute_metrics=accuracy,
        preprocess_logits_for_metrics=lambda out, _: (out[0] if isinstance(out, tuple) else out).argmax(-1),
    )
    common.train_and_report(
        trainer, checkpoint, "Held-out accuracy", lambda: f"{trainer.evaluate()['eval_accuracy']:.2%}"
    )


if __name__ == "__main__":
    main()
