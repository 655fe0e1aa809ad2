"""TRL's trainers that have a reference, on tiny data."""

from datasets import Dataset

from trainers import arguments, tokenizer

KINDS = ["DPO", "KTO", "GRPO", "RLOO"]


def low_tokens(completion_ids, **_):
    return [-sum(ids) / len(ids) / 30 for ids in completion_ids]


def rl_trainer(kind, folder, model, name="column_adafactor", extras=None, **settings):
    import trl

    rows, extras = [{"prompt": f"{n} 3"} for n in range(8, 40)], extras or {}
    if kind == "DPO":
        rows = [row | {"chosen": " 4 5", "rejected": " 6 7"} for row in rows]
    elif kind == "KTO":
        rows = [row | {"completion": (" 6 7", " 4 5")[n % 2], "label": bool(n % 2)} for n, row in enumerate(rows)]
    else:
        settings, extras = (
            {"max_completion_length": 4, "num_generations": 2} | settings,
            {"reward_funcs": low_tokens} | extras,
        )
    settings = {"max_steps": 3, "learning_rate": 1e-3, "bf16": False, "beta": 0.1} | settings
    args = arguments(folder, name, kind=getattr(trl, f"{kind}Config"), **settings)
    data = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer()}
    return getattr(trl, f"{kind}Trainer")(model, args=args, **data, **extras)
