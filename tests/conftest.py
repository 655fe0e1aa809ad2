import atexit
import gc
import os

# Tests run in several processes at once, where idle OpenMP threads that spin would starve the others.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

import pytest
import torch

from interpreter import speed_up_the_interpreter

# Triton reads this when kernels are defined. With a GPU, the same tests run compiled on it.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    speed_up_the_interpreter()


def pytest_collection():
    gc.disable()  # imports leave little garbage, and searching for it is slow


def pytest_collection_modifyitems(items):
    """Tests that start processes go last, when the kernels are in the cache. Each rank would otherwise compile them."""
    items.sort(key=lambda item: item.path.parent.name not in ("compact", "contract", "core", "kernels", "optimizers"))


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(100_000)  # compilers allocate much, and leave little garbage
    gc.enable()
    atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked


@pytest.fixture(autouse=True, scope="module")
def what_outlasts_a_file_is_not_searched_again():
    """Each `Trainer.train()` collects garbage, which takes most of a second if it must visit every library."""
    yield
    gc.collect()
    gc.freeze()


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
