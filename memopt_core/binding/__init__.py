"""What every integration does, written once. Integrations import this package and `memopt_core`, and nothing below."""

from memopt_core._logs import logger, quietly
from memopt_core._overrides import Original, Overrides
from memopt_core.binding.binding import Binding, take_compact_request
from memopt_core.binding.changes import before_new_entries_change, whole_values, write_whole_values
from memopt_core.binding.ddp import ddp_in, hidden_from_ddp
from memopt_core.binding.summary import announce_summary
from memopt_core.distributed.averaging import average_, rank, world_size
from memopt_core.engine.roles import UNSHARDABLE, described_groups, model_groups, roles_in
from memopt_core.optimizers.columns.quantised.adapter import (
    ADAPTER_FILE,
    Adapter,
    AdapterWriter,
    former_vocabulary_size,
    save_as_adapter,
)
from memopt_core.optimizers.columns.quantised.overlay import add_saved_overlays, frozen_copy, overlays_in
from memopt_core.optimizers.columns.quantised.setup import refuse_beside_adapters
from memopt_core.options import Betas, Fragments, Group, KernelOptions, OptionSpec, suggestion
from memopt_core.options.text import parse_options, parse_value, split_options
from memopt_core.registry import Capabilities, Entry, capabilities_of, lookup
from memopt_core.state import unwrap
from memopt_core.stats.recording import PREFIX, format_bytes, on_new_stats

__all__ = [
    "ADAPTER_FILE",
    "PREFIX",
    "UNSHARDABLE",
    "Adapter",
    "AdapterWriter",
    "Betas",
    "Binding",
    "Capabilities",
    "Entry",
    "Fragments",
    "Group",
    "KernelOptions",
    "OptionSpec",
    "Original",
    "Overrides",
    "add_saved_overlays",
    "announce_summary",
    "average_",
    "before_new_entries_change",
    "capabilities_of",
    "ddp_in",
    "described_groups",
    "format_bytes",
    "former_vocabulary_size",
    "frozen_copy",
    "hidden_from_ddp",
    "logger",
    "lookup",
    "model_groups",
    "on_new_stats",
    "overlays_in",
    "parse_options",
    "parse_value",
    "quietly",
    "rank",
    "refuse_beside_adapters",
    "roles_in",
    "save_as_adapter",
    "split_options",
    "suggestion",
    "take_compact_request",
    "unwrap",
    "whole_values",
    "world_size",
    "write_whole_values",
]
