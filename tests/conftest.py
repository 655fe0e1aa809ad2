import os

# Tests run in several processes at once, where idle OpenMP threads that spin would starve the others.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

import pytest
import torch

# Triton reads this when kernels are defined. With a GPU, the same tests run compiled on it.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def kernel_tests_split_their_work(request):
    torch.set_num_threads(3 if request.path.parent.name == "kernels" else 1)


@pytest.fixture(autouse=True)
def mixed_precision_does_not_outlast_its_test():
    """Transformers 4 keeps `bf16=True` in the environment, where the next Trainer would find it."""
    yield
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


@pytest.fixture
def model_folder(tmp_path):
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel
    from tokenizers.pre_tokenizers import Whitespace
    from transformers import PreTrainedTokenizerFast

    import models

    words = Tokenizer(WordLevel({word: index for index, word in enumerate(models.WORDS)}, "end"))
    words.pre_tokenizer = Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end").save_pretrained(tmp_path / "model")
    models.seeded(models.gpt2).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def text_file(tmp_path):
    import models

    (tmp_path / "text.txt").write_text(" ".join(models.WORDS * 60))
    return tmp_path / "text.txt"
