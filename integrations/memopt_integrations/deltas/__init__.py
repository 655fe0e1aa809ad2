"""What a fine-tune changed, as a small file: making it, applying it, and exporting it for peft."""

from memopt_integrations._extras import needs_extra

with needs_extra("hf"):
    from memopt_core.binding import DeltaError
    from memopt_integrations.deltas.comparing import Report, diff
    from memopt_integrations.deltas.delta_file import Delta as Delta
    from memopt_integrations.deltas.delta_file import holds_changes as holds_changes
    from memopt_integrations.deltas.loaded import AppliedDelta, apply_delta, remove_delta
    from memopt_integrations.deltas.merging import merge
    from memopt_integrations.deltas.peft_export import export_peft
    from memopt_integrations.deltas.rebuilding import apply
    from memopt_integrations.deltas.tracking import ChangeTracker as ChangeTracker  # for Trainer, and not for users
    from memopt_integrations.deltas.tracking import load_changes

__all__ = [
    "AppliedDelta",
    "DeltaError",
    "Report",
    "apply",
    "apply_delta",
    "diff",
    "export_peft",
    "load_changes",
    "merge",
    "remove_delta",
]
