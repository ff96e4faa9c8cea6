"""The cache of built kernels. A stand-in source keeps each build short."""

import ctypes
import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

import specfx
from specfx import native
from specfx.lowering.cpu import build

SOURCE = 'extern "C" int specfx_run() { return %d; }'


@pytest.fixture
def cache(tmp_path, monkeypatch):
    (tmp_path / "csrc").mkdir()
    (tmp_path / "csrc/program.cpp").write_text(SOURCE % 1)
    monkeypatch.setattr(build, "SOURCES", tmp_path / "csrc")
    monkeypatch.setenv("SPECFX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(native, "_load", native._load.__wrapped__)  # each load is a new process's
    return tmp_path / "cache"


def answer():
    return build.load_library().specfx_run(b"", 0, ctypes.c_void_p(), 1, None)


def test_built_once_into_a_private_folder(cache):
    assert answer() == 1
    (library,) = cache.iterdir()
    built = library.stat()
    os.link(library, cache.with_name("held"))  # so that a new file could not get its inode
    assert answer() == 1
    assert library.stat().st_ino == built.st_ino
    assert cache.stat().st_mode & 0o077 == 0


def test_the_key_covers_sources_flags_and_compiler(cache, monkeypatch):
    answer()
    (build.SOURCES / "program.cpp").write_text(SOURCE % 2)
    assert answer() == 2
    (build.SOURCES / "new.h").write_text("")
    answer()
    monkeypatch.setattr(build, "_instruction_set_flags", lambda: ["-DOTHER"])
    answer()
    monkeypatch.setenv("CXX", f"{build.compiler_command()[0]} -g")
    answer()
    assert len(list(cache.iterdir())) == 5


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:900] + b"\xff" * 64 + b[964:]],
)
def test_a_damaged_library_is_rebuilt(cache, damage, monkeypatch):
    answer()
    (library,) = cache.iterdir()
    moved = cache.with_name("moved")  # a path that this process has not loaded before
    moved.mkdir(mode=0o700)
    (moved / library.name).write_bytes(damage(library.read_bytes()))
    monkeypatch.setenv("SPECFX_CACHE_DIR", str(moved))
    assert answer() == 1
    assert (moved / library.name).stat().st_size == library.stat().st_size


def test_builds_at_the_same_time_leave_one_whole_library(cache, monkeypatch):
    monkeypatch.setattr(build, "_loading", {"plain": nullcontext()})  # as processes share no lock
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: answer(), range(4))) == [1] * 4
    assert len(list(cache.iterdir())) == 1


def test_a_folder_that_others_can_write_is_not_used(cache):
    cache.mkdir()
    os.chmod(cache, 0o777)
    assert answer() == 1
    assert not list(cache.iterdir())


def test_a_cache_that_cannot_be_made_does_not_stop_the_build(cache):
    cache.write_text("a file in the way")
    assert answer() == 1


def test_a_full_cache_gives_a_private_build(cache, tmp_path, monkeypatch):
    def no_room(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    compiler = tmp_path / "compiler"  # which cannot write to the cache either
    real = build.compiler_command()[0]
    compiler.write_text(f'#!/bin/sh\ncase "$*" in *{cache}/*) exit 1;; esac\nexec {real} "$@"\n')
    compiler.chmod(0o700)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setattr(os, "replace", no_room)
    assert answer() == 1
    assert not list(cache.iterdir())


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [("no-such-compiler", "was not found"), (shutil.which("false"), "failed")],
)
@pytest.mark.usefixtures("no_grad")
def test_without_a_compiler_the_reference_runs_with_a_warning(
    compiler, cause, monkeypatch, new_reports
):
    monkeypatch.setenv("CXX", compiler)
    model, x = torch.nn.Linear(4, 4), torch.randn(3, 4)
    with pytest.warns(specfx.SpecfxWarning, match=cause):
        torch.testing.assert_close(specfx.compile(model)(x), model(x))
    (report,) = new_reports()
    assert report.lowering == "reference"
    assert cause in report.declined[0].reason
