"""Models that come inside something else: a multimodal wrapper, or PEFT's."""

import json

import pytest
import safetensors.torch
import torch
import transformers

import specfx
from specfx.decode.loading.slices import load_slices
from tests.support.families import PROMPTS, tiny_config
from tests.support.models import perturbed, plain_decoding, tiny

pytestmark = pytest.mark.usefixtures("no_grad")
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
WRAPPERS = {"mistral3": {}, "qwen3_vl": {"rope_parameters": _SECTIONS}, "qwen3_5": {}}


@pytest.mark.parametrize("model_type", WRAPPERS)
def test_a_multimodal_checkpoint_loads_by_name_and_decodes_text(model_type, tmp_path):
    torch.manual_seed(0)
    config = tiny_config(model_type, **WRAPPERS[model_type])
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    perturbed(model.eval()).save_pretrained(tmp_path)
    expected = [plain_decoding(model, prompt, 6) for prompt in PROMPTS]
    for source in (tmp_path, model):
        assert (
            specfx.Speculator(source, "ngram", 2, eager=True).generate(PROMPTS, 6).tokens
            == expected
        )
    sliced = load_slices(str(tmp_path), config, None, None, False, "stored")
    assert specfx.Speculator(sliced, eager=True).generate(PROMPTS, 6).tokens == expected


@pytest.fixture
def adapted(tmp_path):
    import peft

    tiny().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    before = plain_decoding(base, PROMPTS[0], 8)
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(base, settings).eval()
    model.save_pretrained(tmp_path / "adapter")
    expected = plain_decoding(model, PROMPTS[0], 8)
    assert expected != before
    return model, tmp_path / "adapter", [expected]


@pytest.mark.parametrize("eager", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_peft_model_and_its_folder_decode_as_peft_does(adapted, eager):
    model, folder, expected = adapted
    for source in (folder, model):
        speculator = specfx.Speculator(source, "ngram", 2, eager=eager)
        assert speculator.generate(PROMPTS[:1], 8).tokens == expected
    with model.disable_adapter():
        assert speculator.generate(PROMPTS[:1], 8).tokens == [plain_decoding(model, PROMPTS[0], 8)]


def test_an_adapter_that_lacks_a_weight_is_refused(adapted):
    path = adapted[1] / "adapter_model.safetensors"
    _, *others = safetensors.torch.load_file(path).items()
    safetensors.torch.save_file(dict(others), path)
    with pytest.raises(specfx.ArgumentError, match=r"does not fit its base model at .*down_proj"):
        specfx.Speculator(adapted[1])


def test_an_adapter_for_another_revision_of_its_base_is_refused(adapted):
    path = adapted[1] / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"revision": "step-100"}))
    with pytest.raises(specfx.ArgumentError, match="revision 'step-100'"):
        specfx.Speculator(adapted[1])


def test_an_adapter_that_lives_in_pefts_wrapper_is_refused():
    import peft

    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(specfx.ArgumentError, match="not PROMPT_TUNING"):
        specfx.Speculator(peft.get_peft_model(tiny(), settings))
