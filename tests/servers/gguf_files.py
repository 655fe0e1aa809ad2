"""A Llama and its LoRA adapter as GGUF files, since conda-forge's llama.cpp comes without its converters."""

import json

import gguf
from safetensors.torch import load_file
from transformers import AutoConfig


def _write(writer, config, tensors):
    """`tensors` maps a layer and a suffix to values. llama.cpp's rotary embedding pairs neighbours, and not halves."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for (layer, suffix), values in tensors.items():
        if layer.endswith(("q_proj", "k_proj")) and not suffix.endswith("lora_a"):
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(f"{names.get_name(layer)}.{suffix}", values.float().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_model(folder, path):
    config, writer = AutoConfig.from_pretrained(folder), gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    words = json.loads((folder / "tokenizer.json").read_text())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(words["vocab"], key=words["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in words["merges"]])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    tensors = load_file(folder / "model.safetensors")
    _write(writer, config, {tuple(name.rsplit(".", 1)): values for name, values in tensors.items()})


def write_adapter(base, folder, path):
    """As llama.cpp's converter does, take the one `lora_alpha` and only the LoRA matrices."""
    writer, tensors = gguf.GGUFWriter(path, "llama"), {}
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    alpha = json.loads((folder / "adapter_config.json").read_text())["lora_alpha"]
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
    for name, values in load_file(folder / "adapter_model.safetensors").items():
        layer, kind, _ = name.removeprefix("base_model.model.").rsplit(".", 2)
        if kind in ("lora_A", "lora_B"):
            tensors[layer, f"weight.{kind.lower()}"] = values
    _write(writer, AutoConfig.from_pretrained(base), tensors)
