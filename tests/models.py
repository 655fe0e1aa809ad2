"""Tiny real architectures with random weights, and batches for them."""

import torch
import transformers
from torch import nn

VOCABULARY = 67
WORDS = ["end", "red", "green", "blue", "cat", "dog", "bird"]
_ENCODER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


def gpt2(**more):
    config = {
        "n_embd": 16,
        "n_layer": 2,
        "n_head": 2,
        "n_positions": 32,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=VOCABULARY, **config | more))


def llama(head=transformers.LlamaForCausalLM, **more):
    return head(transformers.LlamaConfig(**{"vocab_size": VOCABULARY} | _ENCODER | more))


def bert(head=transformers.BertForMaskedLM, **more):
    return head(transformers.BertConfig(vocab_size=VOCABULARY, max_position_embeddings=32, **_ENCODER | more))


def t5():
    config = {
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 24,
        "num_layers": 1,
        "num_heads": 2,
        "decoder_start_token_id": 0,
    }
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=VOCABULARY, **config))


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [
            nn.Conv2d(1, 4, 2, bias=False),
            nn.BatchNorm2d(4),
            nn.Tanh(),
            nn.Conv2d(4, 6, 1),
            nn.Flatten(),
        ]
        self.layers = nn.Sequential(*layers, nn.Linear(18, 20), nn.ReLU(inplace=True), nn.Linear(20, VOCABULARY))

    def forward(self, input_ids, labels):
        images = (input_ids / VOCABULARY).view(-1, 1, 2, 4).to(self.layers[0].weight.dtype)
        return {"loss": nn.functional.cross_entropy(self.layers(images), labels[:, 0])}


def seeded(make, *args, **keywords):
    torch.manual_seed(0)
    return make(*args, **keywords)


def batch(seed, size=4):
    ids = torch.randint(VOCABULARY, (size, 8), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids}


def dataset(size=32):
    # No model predicts the first token, but Transformers 4 would count its label.
    return [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in batch(0, size)["input_ids"].tolist()]
