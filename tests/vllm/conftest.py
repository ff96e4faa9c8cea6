"""These tests run in an environment with vLLM; see `make test-vllm`."""

import gc
import os
import tempfile

import pytest

_scratch = tempfile.TemporaryDirectory()

# Importing and tracing make many objects that live long. Forked engines inherit this.
gc.set_threshold(100_000)

# vLLM reads these when it is imported.
os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_CACHE_ROOT=_scratch.name,
    OMP_NUM_THREADS="1",
)

SIZES = {"hidden_size": 128, "num_attention_heads": 2, "head_dim": 64, "initializer_range": 0.1}


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Tiny checkpoints. Few tokens make even a random drafter right at times."""
    import torch
    from eagle3 import Head

    from tests.support.models import noisy_copy, tiny

    root = tmp_path_factory.mktemp("models")
    dense = tiny("llama", **SIZES, vocab_size=8, attention_bias=True)
    moe = tiny("qwen3_moe", **SIZES, vocab_size=8, moe_intermediate_size=64, num_hidden_layers=3)
    for name, model in {"dense": dense, "moe": moe, "draft": noisy_copy(dense)}.items():
        model.save_pretrained(root / name)
    Head(moe, [0, 1, 2], torch.arange(1, 8), 128).save(root / "head")
    return {name: str(root / name) for name in ("dense", "moe", "draft", "head")}
