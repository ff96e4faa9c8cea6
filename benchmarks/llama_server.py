"""llama.cpp as a peer: its own copies of the checkpoints, and its server on loopback."""

import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import torch
from huggingface_hub import snapshot_download

_START_SECONDS = 120
_direct = build_opener(ProxyHandler({}))


def gguf(source, model, kind, flags=()):
    """The model in llama.cpp's format, made once. `kind` is bf16, or a type of its quantiser."""
    path = source / "models" / f"{Path(model).name}-{kind}.gguf"
    if path.exists():
        return path
    part = path.with_suffix(".part")
    if kind == "bf16":
        files = ["*.json", "*.safetensors", "*.txt"]
        folder = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files)
        command = [sys.executable, source / "convert_hf_to_gguf.py", folder, "--outtype", kind]
        command += ["--outfile", part, *flags]
    else:
        command = [source / "build/bin/llama-quantize", gguf(source, model, "bf16"), part, kind]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return part.rename(path)


@contextmanager
def serving(source, model, flags, slots=1, context=2304):
    """Gives a function from a prompt's ids and a count to the greedy answer's ids."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    threads = torch.get_num_threads()
    command = [source / "build/bin/llama-server", "-m", model, "--host", "127.0.0.1"]
    command += ["--port", port, "-t", threads, "-td", threads, "-np", slots]
    command += ["-c", slots * context, "--cache-ram", 0, *flags]

    def decode(prompt, count, **settings):
        body = {"prompt": prompt, "n_predict": count, "temperature": 0, "samplers": ["top_k"]}
        body |= {"top_k": 1, "cache_prompt": False, "return_tokens": True, **settings}
        request = Request(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode())
        with _direct.open(request, timeout=600) as reply:
            return json.load(reply)["tokens"]

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), **quiet) as server:
        try:
            _wait_for(server, decode)
            yield decode
        finally:
            server.kill()


def _wait_for(server, decode):
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            return decode([1, 2, 3], 8)
        except OSError:
            time.sleep(0.2)
    raise RuntimeError(f"the server did not start: {' '.join(server.args)}")
