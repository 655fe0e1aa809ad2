"""Whatever the model, its loading, the user's edits and the way of saving, a fine-tune is neither lost nor mixed up.

Each seed draws one case. `scripts/test.sh families` draws one for every family that Transformers has.
"""

import copy
import os
import random
import zlib
from dataclasses import dataclass, replace

import pytest
import torch
import transformers
from torch import nn

import memopt_integrations.hf  # noqa: F401
import quantised
from families import FAMILIES, inputs_for, outputs, tiny
from memopt_core import CheckpointError, OptionError, create_optimizer, load_adapter
from memopt_core.binding import overlays_in
from memopt_integrations import deltas
from support import assert_identical
from trainers import arguments

pytestmark = pytest.mark.one_transformers

USUAL = ["llama", "gpt2", "bert", "t5", "mixtral", "gemma3", "whisper", "vit", "bart", "gpt_neox"]
EDITS = ["new head", "freeze", "add tokens", "untie", "edit"]
# Resized, these are refused: Mllama until the base is resized too, and T5Gemma2 by Transformers' own checks.
NOT_RESIZED = ["mllama", "t5gemma2"]
SAVED_AT, STEPS = 2, 4


@dataclass(frozen=True)
class Case:
    family: str
    stored_in: torch.dtype
    shard_size: str
    subfolder: str
    quantiser: str | None
    edits: tuple[str, ...]
    method: str
    layers: str | None
    in_trainer: bool


def drawn(family, seed):
    draw = random.Random(zlib.crc32(f"{family} {seed}".encode()))
    quantiser = draw.choice([None, "nf4", "fp4"])
    methods = ["column_adafactor", "stream_adafactor", *([] if quantiser else ["column_adam", "nanoadam"])]
    return Case(
        family,
        draw.choice([torch.float32, torch.bfloat16]),
        draw.choice(["1GB", "20KB"]),
        draw.choice(["", "", "inner"]),
        quantiser,
        tuple(edit for edit in EDITS if draw.random() < 0.4),
        method := draw.choice(methods),
        draw.choice([None, "all", "linear"]) if method.endswith("adafactor") else None,
        not quantiser or draw.random() < 0.5,
    )


def token_tables(model):
    try:
        tables = model.get_input_embeddings(), model.get_output_embeddings()
    except NotImplementedError:
        return None
    return tables if isinstance(tables[0], nn.Embedding) and type(tables[1]) is nn.Linear else None


def unquantised(model):
    return {
        name: param
        for name, param in model.named_parameters()
        if param.is_floating_point() and "column_delta" not in name
    }


class Run:
    """One case's base on disk, and what a user does with it."""

    def __init__(self, case, folder):
        self.case, self.folder = case, folder
        if (model := tiny(case.family)) is None or (inputs := inputs_for(model)) is None:
            pytest.skip("these sizes make no model of this family that runs")
        self.kind, self.inputs, names = type(model), inputs, {layer: name for name, layer in model.named_modules()}
        backbone = set(model.base_model.modules())
        self.heads = [name for layer, name in names.items() if layer not in backbone and type(layer) is nn.Linear]
        self.heads += [names[tables[1]]] if (tables := token_tables(model)) else []
        self.has_new_head = "new head" in case.edits and model.base_model is not model
        self.saved = copy.deepcopy(model.base_model if self.has_new_head else model).to(case.stored_in)
        try:
            self.save_base("base", self.saved)
            self.new = self.kind.from_pretrained(folder / "base", subfolder=case.subfolder, output_loading_info=True)[
                1
            ]["missing_keys"]
            self.loss(loaded := self.load().train())
        except Exception as error:
            assert case.family not in USUAL
            pytest.skip(f"Transformers itself does not save, load, edit and run it so: {error!r}")
        if case.quantiser and not any(param.dtype == torch.uint8 for param in loaded.parameters()):
            pytest.skip("it has no layer to quantise")

    def save_base(self, name, model):
        model.save_pretrained(self.folder / name / self.case.subfolder, max_shard_size=self.case.shard_size)

    def load(self, base="base", seed=0, **changed):
        case = replace(self.case, **changed)
        settings = {"subfolder": case.subfolder, "dtype": torch.float32}
        if case.quantiser:
            config = transformers.BitsAndBytesConfig(
                **quantised.QUANTISERS[case.quantiser], llm_int8_skip_modules=self.heads
            )
            settings |= {"quantization_config": config, "device_map": "cpu"}
        torch.manual_seed(seed)
        model = self.kind.from_pretrained(self.folder / base, **settings)
        for part in model.modules() if case.family.startswith("big") else ():  # or its first pass would draw new layers
            getattr(part, "set_attention_type", str)("original_full")
        for edit in case.edits:
            self.edit(model, edit)
        return model

    @torch.no_grad()
    def edit(self, model, edit):
        tables, params = token_tables(model), unquantised(model)
        if edit == "freeze":
            next(
                (each[0] for each in model.modules() if isinstance(each, nn.ModuleList) and len(each)), nn.Module()
            ).requires_grad_(False)
            next(iter(params.values())).requires_grad_(False)
        elif edit == "add tokens" and tables and self.case.family not in NOT_RESIZED:
            model.resize_token_embeddings(len(tables[0].weight) + 3, mean_resizing=False)
        elif edit == "untie" and tables and tables[1].weight is tables[0].weight:
            tables[1].weight = nn.Parameter(tables[0].weight.clone())
        elif edit == "edit":
            for param in list(params.values())[::5]:
                param.view(-1)[0] += 0.03

    def loss(self, model):
        leaves = torch.utils._pytree.tree_leaves(dict(model(**self.inputs, return_dict=True)))
        return sum((each - 1).square().mean() for each in leaves if getattr(each, "requires_grad", False))

    def train(self, model, output, resume=None):
        """A resumed run is not given the options again."""
        options = {"layers": self.case.layers} if self.case.layers and not resume else {}
        options |= {"density": 0.3} if self.case.method == "stream_adafactor" and not resume else {}
        if self.case.in_trainer:
            args = arguments(
                output,
                self.case.method,
                {"save": "changes"} | options,
                max_steps=STEPS,
                save_strategy="steps",
                save_steps=SAVED_AT,
                learning_rate=1e-3,
                remove_unused_columns=False,
            )
            trainer = transformers.Trainer(model, args, train_dataset=[{"row": 0}] * 16)
            trainer.compute_loss = lambda model, *_, **__: self.loss(model)
            trainer.train(resume_from_checkpoint=resume and str(resume))
            return model
        if resume:
            load_adapter(model, resume)
        optimizer = create_optimizer(self.case.method, model.train(), 1e-3, **options)
        if resume:
            optimizer.load_state_dict(torch.load(resume / "optimizer.pt"))
        for step in range(SAVED_AT if resume else 0, STEPS):
            transformers.set_seed(step)
            self.loss(model).backward()
            optimizer.step()
            optimizer.zero_grad()
            model.save_pretrained(folder := output / f"checkpoint-{step + 1}")
            torch.save(optimizer.state_dict(), folder / "optimizer.pt")
        return model

    def put_on(self, model, checkpoint):
        (load_adapter if self.case.quantiser else deltas.load_changes)(model, checkpoint)
        return model

    def write(self, base, checkpoint):
        return (deltas.merge if self.case.quantiser else deltas.apply)(
            self.folder / base, checkpoint, self.folder / f"from-{base}"
        )


def cloned(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def ties(model):
    names = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        names.setdefault(param, []).append(name)
    return sorted(each for each in names.values() if len(each) > 1)


def check_what_trained(run, before, model):
    start, frozen = (
        before.state_dict(),
        [name for name, param in unquantised(before).items() if not param.requires_grad],
    )
    assert_identical({name: model.get_parameter(name).data for name in frozen}, {name: start[name] for name in frozen})
    if "freeze" in run.case.edits:
        for name, overlay in overlays_in(model).items():
            block = next(
                (each for each in before.modules() if isinstance(each, nn.ModuleList) and len(each)), [nn.Module()]
            )[0]
            is_telling = any(param.dim() == 1 and param.is_floating_point() for param in block.parameters())
            assert not (is_telling and before.get_submodule(name) in block.modules() and overlay.weight.any()), name
    if not run.new:
        return
    run.loss(plain := run.load(quantiser=None).train()).backward()
    for name, param in plain.named_parameters():
        if (
            name in run.new
            and name in unquantised(before)
            and param.numel()
            and param.grad is not None
            and run.case.method != "nanoadam"
        ):
            reached = param.grad.abs() > 1e-3 * param.grad.abs().max() + 1e-7
            assert (model.get_parameter(name) != start[name])[reached].float().mean().nan_to_num(1) > 0.9, name


def check_written(run, model, checkpoint):
    """The oracle adds each overlay to the unquantised base. Stochastic rounding moves a weight by less than an ulp."""
    written, report = run.kind.from_pretrained(
        run.write("base", checkpoint), dtype=torch.float32, output_loading_info=True
    )
    assert not {*report["missing_keys"], *report["unexpected_keys"]}
    expected = run.load(quantiser=None, edits=()).state_dict()
    expected |= {
        name: each for name, each in model.state_dict().items() if name in expected and each.dtype != torch.uint8
    }
    for name, overlay in overlays_in(model).items():
        weight = expected[f"{name}.weight"] = expected[f"{name}.weight"].clone()
        (weight if isinstance(written.get_submodule(name), nn.Linear) else weight.T)[:, overlay.columns] += (
            overlay.weight.data
        )
    tolerance = 2**-7 if run.case.quantiser and run.case.stored_in == torch.bfloat16 else 0
    torch.testing.assert_close(written.state_dict(), expected, rtol=tolerance, atol=0)
    assert ties(written) == ties(model) or "untie" in run.case.edits
    if (tables := token_tables(written)) and not model.config.is_encoder_decoder:
        assert (tables[0].weight is tables[1].weight) == (
            token_tables(model)[0].weight is token_tables(model)[1].weight
        )


def check_another_base(run, checkpoint):
    """It differs as a base with a merged LoRA does: a little, and only in its linear layers."""
    other = copy.deepcopy(run.saved)
    for layer in other.modules():
        if (
            isinstance(layer, nn.Linear | nn.Conv2d | transformers.pytorch_utils.Conv1D)
            and layer is not other.get_output_embeddings()
        ):
            layer.weight.data.add_(2e-4 * torch.randn_like(layer.weight))
    if all(map(torch.equal, other.parameters(), run.saved.parameters())):
        return
    run.save_base("other", other)
    before = cloned(model := run.load("other"))
    with pytest.raises((CheckpointError, deltas.DeltaError), match=r"other values"):
        run.put_on(model, checkpoint)
    assert_identical(cloned(model), before)
    with pytest.raises((CheckpointError, deltas.DeltaError), match=r"other values|has another"):
        run.write("other", checkpoint)


def check(case, folder):
    print(case)
    run = Run(case, folder)
    try:
        model = run.train(run.load(), folder / "run")
    except OptionError as refusal:
        pytest.skip(f"refused at set-up: {refusal}")
    earlier, last = (folder / "run" / f"checkpoint-{step}" for step in (SAVED_AT, STEPS))
    check_what_trained(run, run.load(), model)
    assert_identical(cloned(run.train(run.load(seed=1), folder / "resumed", earlier)), cloned(model))
    expected = outputs(model, run.inputs)
    assert_identical(outputs(run.put_on(run.put_on(run.load(edits=(), seed=2), earlier), last), run.inputs), expected)
    check_written(run, model, last)
    check_another_base(run, last)


if os.environ.get("MEMOPT_EVERY_FAMILY"):
    CASES = [(family, 0) for family in FAMILIES] + [(family, seed) for family in USUAL for seed in range(1, 12)]
else:
    CASES = [(family, seed) for seed, family in enumerate(USUAL)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("family", "seed"), CASES)
def test_a_fine_tune_is_neither_lost_nor_mixed_up(family, seed, tmp_path):
    check(drawn(family, seed), tmp_path)
