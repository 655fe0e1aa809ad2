"""Making TRL's trainers sample from the model that is being trained, and know which model a sample came from."""

import sys
from typing import Any

from memopt_core import OptionError
from memopt_core.binding import Binding, Original, Overrides, overlays_in, with_dense_weights

_IS_OURS = "_memopt_sends_dense_weights"


def _send_dense_weights(owner: Any, name: str, model_of: Any) -> None:
    def named_weights(original: Original, argument: Any) -> Any:
        return with_dense_weights(model_of(argument), original(argument))

    if hasattr(owner, name) and not hasattr(owner, _IS_OURS):
        Overrides().add(owner, name, named_weights).set(owner, _IS_OURS, True)


def send_dense_weights_for(kind: type[Any]) -> None:
    """Make this subclass of Trainer hand vLLM the trained weights of a model with overlays, if it is one of TRL's."""
    module = sys.modules.get(kind.__module__)
    for name in ("_iter_model_params", "_iter_named_params"):  # the second may rename what the first yields
        _send_dense_weights(getattr(module, "VLLMGeneration", None), name, lambda each: each.model)
    _send_dense_weights(module, "_iter_vllm_named_params", lambda model: model)


def _refuse_quantised_server(holder: Any) -> None:
    if (engine := getattr(holder, "llm", None)) is not None:
        quantisation = engine.llm_engine.model_config.quantization
    else:
        client = getattr(holder, "vllm_client", None)  # which only the first process has
        quantisation = client and client.get_server_info()["model_config"].get("quantization")
    if quantisation:
        raise OptionError(
            f"vLLM holds the model in {quantisation}, and would round most of the training away. Serve the "
            "unquantised checkpoint; with vllm_mode='colocate', load that one with a quantization_config."
        )


def check_server(trainer: Any, overrides: Overrides) -> None:
    """Refuse a server that would not get what trains over a quantised base."""
    if not overlays_in(trainer.model):
        return

    def synchronise(original: Original) -> None:
        _refuse_quantised_server(trainer)
        original()

    generation = getattr(trainer, "vllm_generation", None)
    if hasattr(generation, _IS_OURS):
        _refuse_quantised_server(generation)
    elif any(hasattr(sys.modules.get(kind.__module__), _IS_OURS) for kind in type(trainer).__mro__):
        overrides.add(trainer, "_sync_weight", synchronise)  # an asynchronous trainer waits for its server only then
    elif getattr(trainer.args, "use_vllm", False) or hasattr(trainer, "weight_transfer"):
        raise OptionError(
            f"{type(trainer).__name__} would send vLLM the quantised base, without what is trained. Use TRL's "
            "GRPOTrainer, RLOOTrainer or AsyncGRPOTrainer, from TRL 1.20 on, or generate without vLLM."
        )


def follow_streaming(trainer: Any, binding: Binding) -> None:
    """TRL takes the model to stand still between the micro-batches of a step, and a streaming method moves it."""

    def generate(original: Original, *args: Any, **kwargs: Any) -> Any:
        if trainer.model.training:
            trainer._last_loaded_step = -1  # so that a server gets the weights in mid-step too
        # GRPO then keeps the sampling policy's log-probabilities, for its ratios and their clipping.
        with Overrides().set(trainer.args, "gradient_accumulation_steps", 1):
            return original(*args, **kwargs)

    if binding.capabilities.streams and hasattr(trainer, "_generate_and_score_completions"):
        binding.overrides.add(trainer, "_generate_and_score_completions", generate)
