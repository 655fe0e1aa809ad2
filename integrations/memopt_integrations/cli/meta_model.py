"""Where `memopt_core._moved` sends the released `hf_meta`."""

from memopt_integrations._meta.model import meta_model

__all__ = ["meta_model"]
