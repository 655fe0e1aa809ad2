"""`memopt estimate`: each method's memory on a model, its traced peak, and what to recommend."""

from memopt_integrations._extras import needs_extra

with needs_extra("hf"):
    from memopt_integrations.estimate.command import estimate

__all__ = ["estimate"]
