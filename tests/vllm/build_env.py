"""Make a virtual environment in which vLLM's release from PyPI generates on an AVX2 CPU.

The wheel has no CPU kernels, so those that the tests need are built from the source release.
With --no-kernels the environment can import vLLM and build its configs, but not generate.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

BUILD_TOOLS = ["setuptools>=78.1.1,<81", "setuptools-scm", "setuptools-rust", "wheel", "packaging"]
KERNELS = [  # the slowest to compile come first
    *("cpu_attn", "torch_bindings", "cpu_fused_moe", "sgl-kernels/fla", "mla_decode", "mamba_cpu"),
    *("utils", "spec_decode_utils", "cpu_isa", "sampling_kernels", "activation", "layernorm"),
    *("pos_encoding", "dynamic_4bit_int_moe_cpu"),
]
FLAGS = ["-std=c++20", "-O1", "-w", "-fPIC", "-fopenmp", "-mavx2", "-mf16c"]
# The bindings stay on AVX2, since for AVX-512 they would name kernels that are not built.
FOR_SPEED = ["-O3", "-mfma", "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"]
DEFINES = ["VLLM_CPU_EXTENSION", "VLLM_NUMA_DISABLED", "Py_LIMITED_API=3"]


def run(*command, **settings):
    subprocess.run(list(map(str, command)), check=True, **settings)


def edit(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text(), count=1, flags=re.M | re.S)
    if not count:
        sys.exit(f"{path} has nothing like {pattern!r}; this script does not know its release")
    path.write_text(text)


class Environment:
    def __init__(self, folder):
        venv.create(folder, clear=True, with_pip=True)
        self.python = folder / "bin" / "python"

    def path(self, name):
        code = f"import sysconfig; print(sysconfig.get_path({name!r}))"
        return Path(subprocess.check_output([self.python, "-c", code], text=True).strip())

    def install(self, *arguments):
        run(self.python, "-m", "pip", "install", "--quiet", "--no-compile", *arguments)

    def fetch_source(self, version, folder):
        settings = {"VLLM_TARGET_DEVICE": "empty", "VLLM_VERSION_OVERRIDE": version}
        only_source = "--no-deps", "--no-build-isolation", "--no-binary=vllm", f"vllm=={version}"
        download = self.python, "-m", "pip", "download", "--quiet", "--dest", folder
        run(*download, *only_source, env=os.environ | settings)
        with tarfile.open(folder / f"vllm-{version}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
        return folder / f"vllm-{version}"


def build_kernels(environment, source, for_speed):
    """For heads of 64 and 80 features, without oneDNN."""
    folder, torch = source / "csrc" / "cpu", environment.path("purelib") / "torch"
    generator = folder / "generate_cpu_attn_dispatch.py"
    edit(generator, r"^HEAD_DIMS_32 = .*?$", "HEAD_DIMS_32 = [64]")
    edit(generator, r"^HEAD_DIMS_16 = .*?$", "HEAD_DIMS_16 = [80]")
    run(environment.python, generator, cwd=folder)
    edit(folder / "torch_bindings.cpp", r"// Helper function to release oneDNN.*?^#endif", "#endif")

    headers = torch / "include", torch / "include/torch/csrc/api/include"
    includes = [f"-I{path}" for path in (folder.parent, environment.path("include"), *headers)]

    def compiled(name):
        files = "-c", folder / f"{name}.cpp", "-o", folder / f"{name}.o"
        flags = FLAGS + FOR_SPEED * (for_speed and name != "torch_bindings")
        run("g++", *flags, *(f"-D{each}" for each in DEFINES), *includes, *files)
        return files[-1]

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compiled, KERNELS))
    library = source / "kernels.so"
    linked = f"-L{torch / 'lib'}", "-lc10", "-ltorch", "-ltorch_cpu"
    run("g++", "-shared", "-fopenmp", *objects, *linked, "-o", library)
    return library


def correct_slot_mapping(package):
    """In 0.32.0 its fallback for CPUs takes an argument that no caller passes."""
    path = package / "utils" / "cpu_triton_utils.py"
    edit(path, r"^    block_size: int,\n", "")
    edit(path, r"^    BLOCKS_PER_KV_BLOCK:.*?\n", "")
    edit(path, r"^    if BLOCKS_PER_KV_BLOCK.*?_SIZE\n", "")
    edit(path, r"^        block_size,$", "        KV_CACHE_BLOCK_SIZE,")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--vllm", required=True)
    parser.add_argument("--torch", required=True)
    parser.add_argument("--no-kernels", action="store_true")
    parser.add_argument("--for-speed", action="store_true", help="for benchmarks; needs AVX-512")
    arguments = parser.parse_args()

    environment, torch = Environment(arguments.folder.resolve()), f"torch=={arguments.torch}"
    environment.install(torch, *BUILD_TOOLS)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as meanwhile:
        source = environment.fetch_source(arguments.vllm, Path(scratch))
        build = partial(build_kernels, environment, source, arguments.for_speed)
        library = None if arguments.no_kernels else meanwhile.submit(build)
        environment.install(torch, "numba", "pytest", "-r", source / "requirements" / "common.txt")
        environment.install("--no-deps", f"vllm=={arguments.vllm}")
        if library:
            package = environment.path("purelib") / "vllm"
            for name in ("_C", "_C_AVX2", "_C_AVX512"):  # vLLM picks one by the CPU
                shutil.copy(library.result(), package / f"{name}.abi3.so")
            correct_slot_mapping(package)


if __name__ == "__main__":
    main()
