"""Generation sees the trained model, or is refused."""

from functools import partial

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import models
from memopt_core import OptionError, create_optimizer, load_adapter
from memopt_core.binding import overlays_in, with_dense_weights
from quantised import WIDE, load, logits, saved_base
from rl import rl_trainer
from trainers import logged, sft_trainer
from vllm_stand_in import StandIn, serving

pytestmark = pytest.mark.skipif(transformers.__version__ < "5", reason="TRL 0.24 sends weights in another way")
NAME = "column_adafactor"


@pytest.fixture
def base(tmp_path):
    return saved_base(tmp_path / "base")


@pytest.fixture
def server(base, monkeypatch):
    with serving(AutoModelForCausalLM.from_pretrained(base), monkeypatch) as stand_in:
        yield stand_in


def with_server(server, kind, folder, model, *args, **settings):
    return rl_trainer(
        kind, folder, model, *args, use_vllm=True, vllm_mode="server", vllm_server_base_url=server.url, **settings
    )


@pytest.mark.parametrize(("kind", "quantiser"), [("GRPO", "nf4"), ("RLOO", "nf4"), ("GRPO", None)])
def test_the_server_samples_the_trained_model(kind, quantiser, server, base, tmp_path):
    model = load(base, quantiser) if quantiser else AutoModelForCausalLM.from_pretrained(base)
    first, trainer = logits(model), with_server(server, kind, tmp_path, model, learning_rate=3e-3)
    trainer.train()
    assert server.updates == 3
    assert kind != "GRPO" or max(logged(trainer, "sampling/sampling_logp_difference/max")) < 1e-4
    trainer.vllm_generation.sync_weights()
    torch.testing.assert_close(logits(server.model), logits(model))
    assert (logits(model) - first).abs().max() > 0.02


def test_a_server_that_would_round_is_refused(server, base, tmp_path):
    server.quantisation = "bitsandbytes"
    with pytest.raises(OptionError, match="vLLM holds the model in bitsandbytes"):
        with_server(server, "GRPO", tmp_path, load(base)).train()


def test_a_trainer_with_its_own_way_to_vllm_is_refused(base, tmp_path):
    trainer = sft_trainer(tmp_path, NAME, {}, load(base))
    trainer.args.use_vllm = True
    with pytest.raises(OptionError, match="would send vLLM the quantised base"):
        trainer.train()


def changed(model, size, **options):
    create_optimizer(NAME, model, **options)
    for param in (each for each in model.parameters() if each.requires_grad and "new_tokens" not in options):
        param.data += size * torch.randn_like(param)
    return model


@pytest.mark.parametrize(
    ("make", "quantiser"),
    [(partial(models.gpt2, n_embd=64), "nf4"), (models.llama, "int8"), (models.llama, "torchao")],
    ids=["transposed", "int8", "torchao"],
)
def test_the_asynchronous_trainer_sends_the_trained_model_of_two_stages(make, quantiser, tmp_path):
    from trl.trainer import async_grpo_trainer

    model = load(base := saved_base(tmp_path, lambda **_: make()), quantiser, skip=["lm_head", "c_fc", "up_proj"])
    first, server = logits(model), StandIn(AutoModelForCausalLM.from_pretrained(base))
    changed(changed(model, 0.03), 0.03, seed=1)
    server.load_weights(async_grpo_trainer._iter_vllm_named_params(model))
    assert (logits(server.model) - logits(model)).norm() < 0.05 * (first - logits(model)).norm()


def test_a_layer_that_the_checkpoint_names_otherwise_is_sent_as_trained(server, tmp_path):
    config = transformers.GPTNeoXConfig(vocab_size=64, num_hidden_layers=1, num_attention_heads=2, **WIDE)
    model = load(saved_base(tmp_path / "neox", lambda **_: transformers.GPTNeoXForCausalLM(config)), skip=["dense"])
    trainer = with_server(server, "GRPO", tmp_path, changed(model, 0.03, layers="all"))
    sent, head = dict(trainer.vllm_generation._iter_named_params()), model.get_output_embeddings()
    assert "lm_head" in overlays_in(model)
    torch.testing.assert_close(sent["embed_out.weight"], head(torch.eye(64)).T.detach())
    assert not any("column_delta" in name for name in sent)


def test_a_change_below_bf16s_resolution_reaches_the_server_on_average(base):
    def sent(model):
        return dict(with_dense_weights(model, model.named_parameters()))["model.layers.0.mlp.up_proj.weight"].float()

    before = sent(model := changed(load(base, dtype=torch.bfloat16), 0, rank=64))
    model.model.layers[0].mlp.up_proj.column_delta.weight.data.fill_(1e-5)
    assert (sent(model) - before).mean() == pytest.approx(1e-5, rel=0.1)


def test_streaming_gives_grpo_the_ratios_to_the_model_that_sampled(tmp_path):
    def clipped(name):
        settings = {"gradient_accumulation_steps": 4, "epsilon": 1e-4, "learning_rate": 3e-3, "max_steps": 2}
        (trainer := rl_trainer("GRPO", tmp_path, models.seeded(models.llama), name, **settings)).train()
        return max(logged(trainer, "clip_ratio/region_mean"))

    assert clipped("stream_adafactor") > 0.05 > clipped(NAME) == 0


def test_streaming_sends_weights_that_have_moved_in_mid_step(server, base, tmp_path):
    settings = {"gradient_accumulation_steps": 2, "steps_per_generation": 1, "max_steps": 2}
    (trainer := with_server(server, "GRPO", tmp_path, load(base), "stream_adafactor", **settings)).train()
    assert server.updates == 4
    assert max(logged(trainer, "sampling/sampling_logp_difference/max")) < 1e-4


def test_a_quantised_model_of_unsloths_is_refused(base, tmp_path):
    changed(load(base), 0.01).save_pretrained(tmp_path / "adapter")
    model = load(base)
    model.save_pretrained_merged = model.save_pretrained  # which Unsloth gives each model that it loads
    for set_up in (partial(create_optimizer, NAME, model), partial(load_adapter, model, tmp_path / "adapter")):
        with pytest.raises(OptionError, match="does not import unsloth"):
            set_up()
    assert not overlays_in(model)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"rank": 8}, "--max-lora-rank 8."),
        ({"rank": 40}, "--max-lora-rank 64."),
        ({"layers": "all"}, "such as lm_head.weight. To serve it, use `memopt merge`."),
        ({"new_tokens": [3]}, "such as lm_head.weight. To serve it, use `memopt merge`."),
    ],
)
def test_saving_says_what_vllm_needs(options, advice, base, tmp_path, caplog):
    changed(load(base), 0.01, **options).save_pretrained(tmp_path / "adapter")
    assert caplog.messages[-1].endswith(advice)
