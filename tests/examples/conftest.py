import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from transformers import PreTrainedTokenizerFast

import models
from models import WORDS


@pytest.fixture
def model_folder(tmp_path):
    words = Tokenizer(WordLevel({word: index for index, word in enumerate(WORDS)}, "end"))
    words.pre_tokenizer = Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end").save_pretrained(tmp_path / "model")
    models.seeded(models.gpt2).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(WORDS * 60))
    return tmp_path / "text.txt"
