"""What becomes of a config, and what vLLM's releases must still have."""

import ast
import copy
import inspect
import json
import os
import subprocess
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import vllm
from vllm.compilation.counter import compilation_counter
from vllm.config import CompilationMode, VllmConfig, set_current_vllm_config

import specfx
from specfx.vllm import compilation_config, private, releases
from tests.support import ROOT
from tests.vllm.layers import cache_key, config_of


def test_naming_the_backend_is_enough(folders):
    short, long = (
        config_of(folders["dense"], each) for each in ({"backend": "specfx"}, compilation_config())
    )
    for compilation in (short.compilation_config, long.compilation_config):
        assert (compilation.mode, compilation.custom_ops) == (
            CompilationMode.DYNAMO_TRACE_ONCE,
            ["none"],
        )
        assert (compilation.backend, compilation.ir_enable_torch_wrap) == (
            "specfx.vllm.backend",
            True,
        )


@pytest.mark.parametrize("passes_only", [False, True])
def test_an_option_changes_the_key_of_the_cache(folders, passes_only):
    def key(**options):
        as_json = json.dumps(compilation_config(passes_only=passes_only, **options))
        return cache_key(folders["dense"], json.loads(as_json))

    keys = [key(), key(sp_min_tokens=7), key(draft_options={"sp_min_tokens": 7})]
    assert (len(set(keys)), key()) == (3, keys[0])
    with mock.patch.object(private, "tensor_parallel_name", return_value="7"):
        assert (key() != keys[0]) == passes_only  # only they are stored, with the group's name


@pytest.mark.parametrize(
    ("compilation", "settings", "remedy"),
    [
        (compilation_config(), {"enforce_eager": True}, "unset enforce_eager"),
        (compilation_config(), {"enable_lora": True}, "turn LoRA off"),
        (compilation_config() | {"mode": 0}, {}, 'set "mode": 2'),
        (compilation_config(passes_only=True), {"optimization_level": 0}, 'set "mode": 3'),
        (compilation_config(passes_only=True) | {"mode": 2, "backend": "eager"}, {}, '"inductor"'),
    ],
)
def test_a_setting_that_bypasses_specfx_warns(folders, compilation, settings, remedy):
    with pytest.warns(specfx.SpecfxWarning, match=f"vLLM will not run it: .*{remedy}"):
        config = config_of(folders["dense"], compilation, **settings)
    if "enforce_eager" in settings:
        assert config.compilation_config.custom_ops == ["all"]


@pytest.mark.parametrize("passes_only", [False, True])
def test_the_advice_on_a_models_default_of_breakable_graphs_works(folders, passes_only):
    by_default = mock.patch.object(
        VllmConfig, "_uses_breakable_cudagraph_by_default", return_value=True
    )
    make = partial(config_of, folders["dense"], compilation_config(passes_only=passes_only))
    advice = r"not run it: set VLLM_USE_BREAKABLE_CUDAGRAPH=0[^;]*$"
    with by_default, mock.patch.dict(os.environ):
        with pytest.warns(specfx.SpecfxWarning, match=advice):
            assert make().compilation_config.mode == CompilationMode.NONE
        os.environ["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "0"
        assert make().compilation_config.mode == CompilationMode.DYNAMO_TRACE_ONCE


def test_a_model_that_vllm_never_compiles_warns(folders):
    config = config_of(folders["dense"], compilation_config())
    with (
        mock.patch.object(compilation_counter, "num_models_seen", 0),
        pytest.warns(specfx.SpecfxWarning, match="not run it: .* no @support_torch_compile"),
        set_current_vllm_config(config, check_compile=True),
    ):
        torch.nn.Linear(1, 1)


@pytest.mark.parametrize("method", ["draft_model", "ngram"])
def test_a_drafters_part_with_a_tag_of_its_own_is_the_drafters(folders, method):
    """Gemma's inner decoders have such tags."""
    own = {"model": folders["draft"]} if method == "draft_model" else {"prompt_lookup_max": 2}
    drafting = {"method": method, "num_speculative_tokens": 2, **own}
    target = config_of(folders["dense"], compilation_config(), speculative_config=drafting)
    draft = copy.copy(target)
    draft.model_config = target.speculative_config.draft_model_config
    parts = [SimpleNamespace(vllm_config=c, _compile_tag="self_decoder") for c in (target, draft)]
    assert list(map(private.is_drafter, parts)) == [False, method == "draft_model"]


@pytest.mark.parametrize(
    ("compilation", "message"),
    [
        ({"backend": "specfx", "mode": 1}, 'set "mode": 2'),
        (
            {"backend": "specfx", "inductor_compile_config": {"specfx": {"sp_min_token": 1}}},
            "did you mean",
        ),
        ({"backend": "specfx", "inductor_compile_config": {"specfx": 1}}, "must be dicts"),
        (compilation_config(passes_only=True) | {"backend": "specfx"}, "keep one"),
    ],
)
def test_a_bad_config_is_refused(folders, compilation, message):
    with pytest.raises(ValueError, match=message):
        config_of(folders["dense"], compilation)


def test_a_new_release_that_has_the_hooks_is_taken(folders):
    with mock.patch.object(vllm, "__version__", "0.99.0"):
        config = config_of(folders["dense"], {"backend": "specfx"})
    assert config.compilation_config.backend == "specfx.vllm.backend"


def test_what_a_new_release_lacks_is_named_if_specfx_is_selected(folders, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    monkeypatch.delattr("vllm.compilation.passes.inductor_pass.get_pass_context")
    monkeypatch.setitem(releases.ATTRIBUTES, "compilation.decorators", ("renamed_flag",))
    monkeypatch.setitem(releases.SCHEMAS, "vllm.all_reduce.default", ("group_name", "tensor"))
    config_of(folders["dense"], {})
    lacking = (
        r"0\.99\.0 lacks what specfx needs: [\w.]+get_pass_context; the attribute renamed_flag "
        r"in [\w.]+; the op vllm.all_reduce.default\(group_name, tensor\)\. Install"
    )
    with pytest.raises(specfx.SpecfxError, match=lacking):
        config_of(folders["dense"], compilation_config())


def test_all_that_specfx_imports_from_vllm_is_asked_for():
    asked = {
        f"vllm.{module}.{name.partition('.')[0]}"
        for module, names in releases.NAMES.items()
        for name in ("", *names)
    }
    imported = {
        f"{node.module}.{each.name}"
        for node in ast.walk(ast.parse(inspect.getsource(private)))
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "vllm"
        for each in node.names
    }
    assert len(imported) > 10
    assert imported <= {name.rstrip(".") for name in asked}


def test_an_unselected_specfx_changes_nothing_and_loads_little(folders):
    script = f"""
import sys
from tests.vllm import layers
from vllm.config import VllmConfig
def key():
    return layers.cache_key({folders["dense"]!r}, {{}})
hooked = key()
VllmConfig.__post_init__ = VllmConfig.__post_init__.__wrapped__
assert key() == hooked
assert "specfx.backend.compiler" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=200)


def test_what_loads_a_stored_graph_defines_the_ops_that_it_names():
    """A start from the cache never imports what compiles."""
    script = "import torch, specfx.vllm.caching; torch.ops.specfx.states_of"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=200)


def test_without_the_plugin_the_error_says_what_to_set():
    with pytest.raises(specfx.ArgumentError, match="VLLM_PLUGINS"):
        specfx.vllm_passes(None)
