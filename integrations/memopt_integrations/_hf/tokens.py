"""Finding added tokens that the model cannot show, since its table had spare rows for them, as Qwen's has."""

from contextlib import suppress
from typing import Any

from memopt_core.binding import ADDED_TOKENS, LOADED_WITH


def _as_saved(tokenizer: Any, model: Any) -> Any:
    """Return the tokenizer in the model's files, or if they have none, in those that this one was loaded from."""
    given = getattr(model, LOADED_WITH, {})
    cache = given.get("cache_dir") or None
    places = (model.name_or_path, given.get("subfolder", "")), (tokenizer.name_or_path, "")
    for name, subfolder in dict.fromkeys(places):
        with suppress(Exception):  # each kind of tokenizer fails in its own way where it has no files
            saved = type(tokenizer).from_pretrained(name, local_files_only=True, cache_dir=cache, subfolder=subfolder)
            if saved.vocab_size == tokenizer.vocab_size:
                return saved
    return None


def note_added_tokens(model: Any, processor: Any) -> None:
    """Mark the tokens that the base's own tokenizer lacks, so that their rows train. Padding needs no training."""
    tokenizer = getattr(processor, "tokenizer", processor)
    if not (getattr(tokenizer, "added_tokens_decoder", None) and getattr(model, "name_or_path", None)):
        return
    if (saved := _as_saved(tokenizer, model)) is None:
        return
    added = tokenizer.added_tokens_decoder.keys() - ({tokenizer.pad_token_id} - {tokenizer.eos_token_id})
    setattr(model, ADDED_TOKENS, tuple(sorted(token for token in added if token >= len(saved))))
