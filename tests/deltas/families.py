"""A tiny copy of any model family that Transformers can build."""

import contextlib

import torch
import transformers
from transformers.models.auto import configuration_auto

from memopt_integrations.deltas.peft_trace import likely_inputs

FAMILIES = sorted(configuration_auto.CONFIG_MAPPING_NAMES)
HEADS = ["ForSeq2SeqLM", "ForSpeechSeq2Seq", "ForImageTextToText", "ForMaskedLM", "ForCausalLM", "ForCTC"]
HEADS += ["ForImageClassification", ""]
MOST_WEIGHTS = 6_000_000
OWN_SIZES = {"mamba2": {"num_heads": 4, "n_groups": 1}, "deit": {"architectures": ["DeiTForImageClassification"]}}
OWN_SIZES |= {family: {"mamba_n_heads": 4, "mamba_d_head": 16} for family in ("bamba", "granitemoehybrid")}
OWN_SIZES["falcon_h1"] = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_ssm": 64}

_SIZES = {
    32: """hidden_size d_model n_embd dim embed_dim embedding_size emb_dim word_embed_proj_dim projection_dim
        intermediate_size ffn_dim d_ff hidden_dim n_inner encoder_ffn_dim decoder_ffn_dim moe_intermediate_size
        shared_expert_intermediate_size ffn_hidden_size d_inner d_embed image_size attention_hidden_size lru_width
        intermediate_size_mlp out_hidden_size pooler_hidden_size mlp_dim expert_ffn_hidden_size shared_intermediate_size
        true_hidden_size intra_bottleneck_size""",
    2: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers depth
        num_encoder_layers num_attention_heads n_head n_heads num_heads num_key_value_heads encoder_attention_heads
        decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts num_kv_heads""",
    1: "num_experts_per_tok n_group topk_group moe_k moe_topk first_k_dense_replace",
    16: "head_dim d_kv d_head kv_channels q_lora_rank kv_lora_rank v_head_dim max_source_positions",
    8: "qk_nope_head_dim qk_rope_head_dim rotary_dim patch_size mamba_chunk_size mamba_d_state",
    128: "vocab_size decoder_vocab_size max_position_embeddings n_positions max_target_positions entity_vocab_size",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
FROM_THE_DEPTH = ("out_features", "out_indices", "_out_features", "_out_indices", "stage_names", "per_layer_config")
DEPTHS = ("num_hidden_layers", "num_layers", "n_layer")


def shrunk(settings, fills_gaps):
    depth, small = next((settings[key] for key in DEPTHS if isinstance(settings.get(key), int)), None), {}
    for key, value in settings.items():
        if key in FROM_THE_DEPTH:
            continue
        if key == "mrope_section":
            value = [2, 3, 3]
        elif isinstance(value, dict) and key.endswith(("config", "encoder", "decoder", "rope_parameters")):
            value = shrunk(value, fills_gaps)
        elif value is None and key in ("head_dim", "vocab_size", "num_key_value_heads") and fills_gaps:
            value = SIZES[key]
        elif type(value) is int and key in SIZES:
            value = min(value, SIZES[key])
        elif type(value) is int and key.endswith(("token_id", "token_index")) and value > 99:
            value = 100 + value % 28
        elif isinstance(value, list) and len(value) == depth and key != "architectures":
            value = [value[0], value[-1]][:depth]
        elif key in ("hidden_sizes", "conv_dim") and isinstance(value, list | tuple):
            value = [24] * len(value)
        elif key == "depths" and isinstance(value, list | tuple):
            value = [1] * len(value)
        small[key] = value
    return small


def tiny(family):
    """Return a small model of this family with its most usual head, or None if these sizes do not make one."""
    return _tiny(family, fills_gaps=False) or _tiny(family, fills_gaps=True)


def _tiny(family, fills_gaps):
    with contextlib.suppress(Exception):
        kind = transformers.CONFIG_MAPPING[family]
        config = kind.from_dict(shrunk(kind().to_dict(), fills_gaps) | OWN_SIZES.get(family, {}))
        autos = (getattr(transformers, f"AutoModel{head}") for head in HEADS)
        auto = next(auto for auto in autos if kind in auto._model_mapping)
        with torch.device("meta"):
            if sum(param.numel() for param in auto.from_config(config).parameters()) > MOST_WEIGHTS:
                return None
        torch.manual_seed(0)
        return auto.from_config(config, dtype=torch.float32).eval()
    return None


@torch.no_grad()
def outputs(model, inputs):
    torch.manual_seed(0)  # some models draw even when they are evaluated
    leaves = torch.utils._pytree.tree_leaves(dict(model.eval()(**inputs, return_dict=True)))
    return [each for each in leaves if isinstance(each, torch.Tensor) and each.is_floating_point()]


def _random_like(ones):
    return torch.randn_like(ones) if ones.is_floating_point() else torch.randint(3, 20, ones.shape)


def inputs_for(model):
    """Return random inputs on which the model runs, or None."""
    for inputs in likely_inputs(model):
        torch.manual_seed(1)
        inputs = {
            name: each if "mask" in name or name == "use_cache" else _random_like(each) for name, each in inputs.items()
        }
        with contextlib.suppress(Exception):
            if all(each.isfinite().all() for each in outputs(model, inputs)):
                return inputs
    return None
