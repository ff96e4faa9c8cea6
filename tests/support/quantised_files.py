"""Quantised safetensors of tiny models, with the values that other tools find in them."""

import copy
import json

import safetensors.torch
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter
from compressed_tensors.quantization import (
    initialize_module_for_quantization,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from tests.support.gguf_files import model_for


def compressed(weight, preset):
    """A layer's tensors as compressed-tensors stores them, its own widening, and the config."""
    scheme, layer = (
        preset_name_to_scheme(preset, ["Linear"]),
        torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype),
    )
    initialize_module_for_quantization(layer, scheme)
    tensors = {name: torch.ones_like(each) for name, each in layer.state_dict().items()}
    rows, columns = torch.atleast_2d(layer.weight_scale).shape
    tiles = weight.view(rows, -1, columns, weight.shape[1] // columns)
    least, most = tiles.amin((1, 3)), tiles.amax((1, 3))
    if "weight_global_scale" in tensors:
        tensors["weight_global_scale"] = generate_gparam(least.min(), most.max())
    scales, zeros = calculate_qparams(
        least, most, scheme.weights, tensors.get("weight_global_scale")
    )
    tensors |= {"weight": weight, "weight_scale": scales.view(layer.weight_scale.shape)}
    tensors["weight_zero_point"] = zeros.view(layer.weight_scale.shape)
    format = infer_module_format(torch.nn.Linear, scheme).value
    compressor = BaseCompressor.get_value_from_registry(format)
    stored = compressor.compress(tensors, scheme)
    config = {"quant_method": "compressed-tensors", "format": format}
    config["config_groups"] = {"group_0": json.loads(scheme.model_dump_json())}
    return stored, compressor.decompress(stored, scheme)["weight"], config


def fp8_by_block(weight):
    """As DeepSeek and Qwen publish it."""
    stored, plain, _ = compressed(weight, "FP8_BLOCK")
    tensors = {"weight": stored["weight"], "weight_scale_inv": stored["weight_scale"].float()}
    return tensors, plain, {"quant_method": "fp8", "weight_block_size": [128, 128]}


def modelopt_nvfp4(weight):
    stored, plain, _ = compressed(weight, "NVFP4")
    tensors = {"weight": stored["weight_packed"], "weight_scale": stored["weight_scale"]}
    tensors |= {
        "weight_scale_2": 1 / stored["weight_global_scale"][0],
        "input_scale": torch.ones(()),
    }
    return tensors, plain, {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def awq(weight):
    """Any bits will do, since compressed-tensors converts them and widens the result."""
    (features, depth), words = (
        weight.shape,
        lambda rows: torch.randint(-(2**31), 2**31, (rows, len(weight) // 8)).int(),
    )
    tensors = {"qweight": words(depth), "qzeros": words(depth // 128)}
    tensors["scales"] = ((torch.rand(depth // 128, features) + 0.5) * weight.std() / 7).to(
        weight.dtype
    )
    theirs = AutoAWQConverter().process({f"layer.{name}": each for name, each in tensors.items()})
    theirs = {name.removeprefix("layer."): each for name, each in theirs.items()}
    compressor = BaseCompressor.get_value_from_registry("pack-quantized")
    plain = compressor.decompress(theirs, preset_name_to_scheme("W4A16_ASYM", []))["weight"]
    return tensors, plain, {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}


def gptq(weight, order=None):
    """compressed-tensors' codes, transposed. With `order`, the inputs are grouped in that order."""
    order = torch.arange(weight.shape[1]) if order is None else order
    stored, plain, _ = compressed(weight[:, order], "W4A16")
    shifts = torch.arange(0, 32, 4)
    codes = (stored["weight_packed"][..., None] >> shifts & 15).flatten(1)[:, order.argsort()]
    tensors = {"qweight": (codes.unflatten(1, (-1, 8)) << shifts).sum(-1).int().T}
    tensors |= {"scales": stored["weight_scale"].T, "g_idx": (order.argsort() // 128).int()}
    tensors["qzeros"] = torch.full((len(order) // 128, len(weight) // 8), 0x77777777).int()
    return (
        tensors,
        plain[:, order.argsort()],
        {"quant_method": "gptq", "bits": 4, "group_size": 128},
    )


def gptq_by_importance(weight):
    return gptq(weight, torch.randperm(weight.shape[1]))


def write_quantised(folder, quantise, family="llama", **overrides):
    """Gives the model with the widened values. `quantise` is a function above, or a preset."""
    function = quantise if callable(quantise) else lambda weight: compressed(weight, quantise)
    model, tensors = model_for(family, dtype=torch.bfloat16, **overrides), {}
    for name, parameter in model.named_parameters():
        owner, _, own = name.rpartition(".")
        layers = {owner: parameter.data} if owner.endswith("_proj") and own == "weight" else {}
        if parameter.ndim == 3:
            parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}[own]
            for expert, both in enumerate(parameter.data):
                layers |= zip(
                    (f"{owner}.{expert}.{p}" for p in parts), both.chunk(len(parts)), strict=True
                )
        for layer, weight in layers.items():
            stored, plain, settings = function(weight)
            tensors |= {f"{layer}.{part}": each for part, each in stored.items()}
            weight.copy_(plain)
        if not layers:
            tensors[name] = parameter
    config = copy.deepcopy(model.config)
    config.quantization_config = settings
    config.save_pretrained(folder)
    save(tensors, folder)
    return model


def save(tensors, folder):
    own = {
        name: each.detach().clone(memory_format=torch.contiguous_format)
        for name, each in tensors.items()
    }
    safetensors.torch.save_file(own, folder / "model.safetensors")
