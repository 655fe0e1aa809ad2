"""Whatever reports success loads, and gives the tuned outputs. `scripts/test.sh families` tries every family."""

import contextlib
import os

import peft
import pytest
import torch

from families import FAMILIES, inputs_for, outputs, tiny
from memopt_integrations import deltas
from tuning import contents, needs_transformers_5

pytestmark = [needs_transformers_5, pytest.mark.filterwarnings("ignore")]

# Each of these must also be accepted.
SAMPLE = ["llama", "gemma3_text", "bert", "bart", "switch_transformers", "mamba", "whisper", "vit", "wav2vec2"]
# An infinity in its configuration, names that peft changes, ties that merging loses, and an empty tensor.
ODD = ["falcon_h1", "laguna", "luke", "mobilebert", "t5gemma"]


@torch.no_grad()
def changed(model, is_trained):
    """Change a column of each matrix and all of each vector, as the column methods do."""
    torch.manual_seed(2)
    for name, param in model.named_parameters():
        if param.requires_grad and is_trained(name, param):
            part = param if param.dim() < 2 or param.shape[1] < 2 else param[:, 1]
            part += 0.05 * torch.randn_like(part)
    return model


class Comparison:
    def __init__(self, family, tuned):
        self.family, self.tuned, self.inputs, self.refused = family, tuned, inputs_for(tuned), []

    def check(self, what, model, with_weights=True):
        def described(text):
            return f"{self.family}, {what}: {text}"

        if with_weights:
            torch.testing.assert_close(model.state_dict(), self.tuned.state_dict(), atol=1e-5, rtol=1e-5, msg=described)
        if self.inputs is not None:
            for actual, expected in zip(*(outputs(each, self.inputs) for each in (model, self.tuned)), strict=True):
                torch.testing.assert_close(
                    actual, expected, atol=1e-3 * float(expected.abs().max()) + 1e-6, rtol=0, msg=described
                )

    @contextlib.contextmanager
    def may_refuse(self, what):
        try:
            yield
        except deltas.DeltaError as error:
            self.refused.append(f"{what}: {error}")


@pytest.mark.parametrize("family", FAMILIES if os.environ.get("MEMOPT_EVERY_FAMILY") else SAMPLE + ODD)
def test_each_way_of_sharing_is_right_or_refused(family, tmp_path, record_property):
    if (model := tiny(family)) is None:
        assert family not in SAMPLE + ODD
        pytest.skip("it has no tiny copy")
    load, base, tuned = type(model).from_pretrained, tmp_path / "base", tmp_path / "tuned"
    try:
        changed(model, lambda name, param: param.dim() == 1).save_pretrained(base)  # as pretrained biases are not zero
        # Fused experts would only be refused.
        model = changed(load(base), lambda name, param: not (param.dim() == 3 and "expert" in name))
        model.save_pretrained(tuned)
        comparison = Comparison(family, model)
        comparison.check("Transformers alone", load(tuned))
    except Exception:
        if family in SAMPLE + ODD:
            raise
        pytest.skip("Transformers cannot save it and load it again")

    deltas.diff(base, tuned, tmp_path / "delta")
    assert contents(deltas.apply(base, tmp_path / "delta", tmp_path / "rebuilt")) == contents(tuned)
    with comparison.may_refuse("apply_delta"), deltas.apply_delta(served := load(base), tmp_path / "delta"):
        comparison.check("apply_delta", served)
    with comparison.may_refuse("export"):
        deltas.export_peft(base, tuned, tmp_path / "adapter")
        adapted = peft.PeftModel.from_pretrained(load(base), tmp_path / "adapter")
        comparison.check("the adapter", adapted.base_model.model, with_weights=False)
        comparison.check("merged", merged := adapted.merge_and_unload())
        merged.save_pretrained(tmp_path / "merged")
        comparison.check("merged and loaded", load(tmp_path / "merged"))
    record_property("refused", comparison.refused)
    assert family not in SAMPLE or (comparison.inputs is not None and not comparison.refused), comparison.refused


@pytest.mark.parametrize("family", ["t5", "mt5"])
def test_shared_embeddings_are_exported_where_the_head_is_apart(family, tmp_path):
    model = tiny(family)
    model.lm_head.weight = torch.nn.Parameter(0.1 * torch.randn_like(model.lm_head.weight))
    model.save_pretrained(base := tmp_path / "base")
    changed(model, lambda *_: True).save_pretrained(tmp_path / "tuned")
    deltas.export_peft(base, tmp_path / "tuned", tmp_path / "adapter")
    adapted = peft.PeftModel.from_pretrained(type(model).from_pretrained(base), tmp_path / "adapter")
    Comparison(family, model).check("the adapter", adapted.base_model.model, with_weights=False)
    Comparison(family, model).check("merged", adapted.merge_and_unload())
