"""What every integration does, written once. Integrations import this package and `memopt_core`, and nothing below."""

from memopt_core._logs import logger, quietly
from memopt_core._overrides import Original, Overrides
from memopt_core.base.checksum import checksum_of_rest, digest, raw_bytes
from memopt_core.base.files import (
    ADAPTER_FILE,
    CHANGES_FILE,
    WEIGHTS,
    DeltaError,
    TensorFile,
    listed_in,
    open_tensors,
    set_other_results_aside,
    weight_files,
)
from memopt_core.base.names import Conversions, SavedTensors, names_by_tensor, tensors_of
from memopt_core.base.origin import LOADED_WITH, Origin, Provenance
from memopt_core.base.peft_format import VLLM_RANKS, AdapterWriter, vllm_advice
from memopt_core.base.record import BaseRecord, TensorRecord, base_folders, find_origins, is_base_folder, is_transposed
from memopt_core.base.writing import can_take, overwrite, tie
from memopt_core.binding.binding import Binding, take_compact_request
from memopt_core.binding.changes import before_new_entries_change
from memopt_core.binding.ddp import ddp_in, hidden_from_ddp
from memopt_core.binding.reference import SHARING, Shared, Sharing, changes_few_columns, frozen_copy
from memopt_core.binding.summary import announce_summary
from memopt_core.distributed.averaging import average_, rank, world_size
from memopt_core.distributed.shards import is_sharded, whole_values
from memopt_core.engine.roles import UNSHARDABLE, described_groups, model_groups, roles_in
from memopt_core.optimizers.columns.quantised.adapter import Adapter
from memopt_core.optimizers.columns.quantised.dense import add_change_, fill_stochastically, with_dense_weights
from memopt_core.optimizers.columns.quantised.loading import add_saved_overlays
from memopt_core.optimizers.columns.quantised.overlay import overlays_in
from memopt_core.optimizers.columns.quantised.setup import refuse_beside_adapters
from memopt_core.optimizers.columns.quantised.trainable import note_freezing
from memopt_core.options import Betas, Fragments, Group, Indices, KernelOptions, OptionSpec, suggestion
from memopt_core.options.text import parse_options, parse_value, split_options
from memopt_core.registry import ADDED_TOKENS, Capabilities, Entry, capabilities_of, lookup
from memopt_core.state import unwrap
from memopt_core.stats.recording import PREFIX, format_bytes, on_new_stats

__all__ = [
    "ADAPTER_FILE",
    "ADDED_TOKENS",
    "CHANGES_FILE",
    "LOADED_WITH",
    "PREFIX",
    "SHARING",
    "UNSHARDABLE",
    "VLLM_RANKS",
    "WEIGHTS",
    "Adapter",
    "AdapterWriter",
    "BaseRecord",
    "Betas",
    "Binding",
    "Capabilities",
    "Conversions",
    "DeltaError",
    "Entry",
    "Fragments",
    "Group",
    "Indices",
    "KernelOptions",
    "OptionSpec",
    "Origin",
    "Original",
    "Overrides",
    "Provenance",
    "SavedTensors",
    "Shared",
    "Sharing",
    "TensorFile",
    "TensorRecord",
    "add_change_",
    "add_saved_overlays",
    "announce_summary",
    "average_",
    "base_folders",
    "before_new_entries_change",
    "can_take",
    "capabilities_of",
    "changes_few_columns",
    "checksum_of_rest",
    "ddp_in",
    "described_groups",
    "digest",
    "fill_stochastically",
    "find_origins",
    "format_bytes",
    "frozen_copy",
    "hidden_from_ddp",
    "is_base_folder",
    "is_sharded",
    "is_transposed",
    "listed_in",
    "logger",
    "lookup",
    "model_groups",
    "names_by_tensor",
    "note_freezing",
    "on_new_stats",
    "open_tensors",
    "overlays_in",
    "overwrite",
    "parse_options",
    "parse_value",
    "quietly",
    "rank",
    "raw_bytes",
    "refuse_beside_adapters",
    "roles_in",
    "set_other_results_aside",
    "split_options",
    "suggestion",
    "take_compact_request",
    "tensors_of",
    "tie",
    "unwrap",
    "vllm_advice",
    "weight_files",
    "whole_values",
    "with_dense_weights",
    "world_size",
]
