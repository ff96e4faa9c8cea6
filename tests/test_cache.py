"""The cache folder: who may write it, damage, its bound, and `specfx cache`."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from specfx import cache
from specfx.cli import main

KERNELS = f"kernels-{'0' * cache.DIGEST_LENGTH}.so"


def graph(name):
    return f"graph-{name}-{'0' * cache.DIGEST_LENGTH}.pickle"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECFX_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def entry(folder):
    cache.write_entry(path := folder / graph("a"), b"content")
    assert cache.read_entry(path) == b"content"
    return path


def test_only_the_user_can_read_an_entry(entry):
    assert [path.stat().st_mode & 0o077 for path in (entry, entry.parent)] == [0, 0]


@pytest.mark.parametrize("mode", [0o020, 0o002])
@pytest.mark.parametrize("part", ["entry", "folder"])
def test_what_others_can_write_is_not_read(entry, part, mode):
    path = entry if part == "entry" else entry.parent
    path.chmod(path.stat().st_mode | mode)
    assert cache.read_entry(entry) is None


def test_another_users_cache_is_neither_read_nor_written(entry, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: entry.stat().st_uid + 1)
    assert cache.read_entry(entry) is None
    with pytest.raises(PermissionError, match="other users"):
        cache.write_entry(entry, b"other")


def test_every_cut_and_every_changed_byte_is_noticed(entry):
    whole = entry.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            entry.write_bytes(damaged)
            assert cache.read_entry(entry) is None


def test_an_entry_is_not_taken_for_another(entry):
    assert cache.read_entry(entry.rename(entry.with_name(graph("b")))) is None


def test_the_entries_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    paths = [folder / graph(name) for name in "abcd"]
    for time, path in enumerate(paths[:3]):
        cache.write_entry(path, bytes(1000))
        os.utime(path, (time, time))
    (folder / "notes.txt").write_bytes(bytes(9000))
    cache.read_entry(paths[0])
    cache.write_entry(paths[3], bytes(1000))
    assert sorted(folder.iterdir()) == [paths[0], *paths[2:], folder / "notes.txt"]


def write_and_read(path, fill):
    seen = set()
    for _ in range(50):
        cache.write_entry(path, bytes([fill]) * 200_000)
        seen.add(cache.read_entry(path))
    return seen


def test_processes_that_write_at_once_read_only_whole_entries(folder):
    path = folder / graph("a")
    with ProcessPoolExecutor(4, get_context("spawn")) as pool:
        seen = set().union(*pool.map(write_and_read, [path] * 4, range(4)))
    assert seen <= {bytes([fill]) * 200_000 for fill in range(4)}
    assert list(folder.iterdir()) == [path]


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as ending:
        main(["cache", *arguments])
    assert ending.value.code == 0
    return capsys.readouterr()


def test_the_command_shows_and_clears_only_what_is_ours(entry, folder, capsys):
    cache.write_entry(folder / KERNELS, bytes(1 << 20))
    (folder / "graph-karate.pickle").write_text("the user's")
    heading, *lines = command(capsys).out.splitlines()
    assert heading == f"{folder}: 2 entries, 1.0 MiB of at most 256"
    assert sorted(line.split()[-1] for line in lines) == [entry.name, KERNELS]
    assert command(capsys, "--clear").out.startswith("Removed 2 entries")
    assert [path.name for path in folder.iterdir()] == ["graph-karate.pickle"]


def test_the_command_makes_no_folder_and_tells_of_one_that_is_not_used(folder, capsys):
    assert "0 entries" in command(capsys).out
    folder.mkdir()
    folder.chmod(0o777)
    assert "can be written by other users, so specfx does not use it" in command(capsys).err
