import pytest
import torch
from transformers import Trainer, TrainingArguments

import memopt_integrations.hf  # noqa: F401
import models
from memopt_core import REGISTRY
from support import as_text, one_of_each_kind, small_options

# Under the oldest Transformers, one method stands for its kind.
every_method = pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in one_of_each_kind() else pytest.mark.one_transformers) for name in REGISTRY],
)


def arguments(folder, optim="nanoadam", options=None, kind=TrainingArguments, **more):
    settings = {
        "max_steps": 6,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    }
    if options is not None:
        settings["optim_args"] = as_text({k: v for k, v in small_options(optim, **options).items() if k != "lr"})
    return kind(output_dir=str(folder), optim=optim, **settings | more)


class InOrderTrainer(Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def new_trainer(args, model=None, kind=Trainer, **more):
    return kind(model or models.seeded(models.gpt2), args, train_dataset=models.dataset(), **more)


def trained(args, model=None, resume=None, **more):
    trainer = new_trainer(args, model, **more)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def tokenizer():
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel
    from tokenizers.pre_tokenizers import Whitespace
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(WordLevel({str(index): index for index in range(models.VOCABULARY)}, "0"))
    words.pre_tokenizer = Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="0")


def sft_trainer(folder, name, options, model=None, extras=None, **settings):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    data = Dataset.from_list(models.dataset()).remove_columns("labels")
    args = arguments(folder, name, options, SFTConfig, **{"bf16": False} | settings)
    model = model or models.seeded(models.llama)
    return SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer(), **extras or {})
