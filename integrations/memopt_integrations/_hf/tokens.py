"""Finding added tokens that the model cannot show, since its table had spare rows for them, as Qwen's has."""

from typing import Any

from memopt_core.binding import ADDED_TOKENS, LOADED_WITH


def note_added_tokens(model: Any, processor: Any) -> None:
    """Mark the tokens that the base's own tokenizer lacks, so that their rows train. Padding needs no training."""
    tokenizer = getattr(processor, "tokenizer", processor)
    if not (getattr(tokenizer, "added_tokens_decoder", None) and getattr(model, "name_or_path", None)):
        return
    place = {key: value for key, value in getattr(model, LOADED_WITH, {}).items() if value}
    try:
        first = type(tokenizer).from_pretrained(model.name_or_path, local_files_only=True, **place)
        rows = len(model.get_input_embeddings().weight)
    except Exception:  # whatever a tokenizer makes of a base that has none, or a model of having no table
        return
    if first.vocab_size == tokenizer.vocab_size:
        padding = {tokenizer.pad_token_id} - {tokenizer.eos_token_id}
        added = tokenizer.added_tokens_decoder.keys() - padding
        setattr(model, ADDED_TOKENS, tuple(sorted(token for token in added if len(first) <= token < rows)))
