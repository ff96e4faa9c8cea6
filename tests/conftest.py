import inspect
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import specfx
from specfx.cli import main
from tests.support.cluster import close_all
from tests.support.stored import remove_stored_graphs

# Triton reads this when it is imported, and ranks inherit it.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One for each worker, whose tests remove the stored graphs when they must."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPECFX_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cache"))
        yield


@pytest.fixture(scope="module", autouse=True)
def graphs_of_this_file(private_cache):
    """A file's tests share their graphs. What they find does not depend on the order of files."""
    remove_stored_graphs()


@pytest.fixture
def own_graphs():
    """For a test that must trace, or that patches the compiler, which no key would show."""
    remove_stored_graphs()
    yield
    remove_stored_graphs()


@pytest.fixture(autouse=True)
def own_graphs_if_patching(request):
    if "monkeypatch" in inspect.signature(request.function).parameters:
        request.getfixturevalue("own_graphs")


@pytest.fixture(scope="session", autouse=True)
def no_rank_is_left(private_cache):
    yield
    close_all()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def new_reports():
    """A function that gives the reports made since the test began."""
    earlier = len(specfx.reports())
    return lambda: specfx.reports()[earlier:]


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Folders of a tiny target and of its drafter, with a tokenizer and a chat template."""
    from tests.support.models import (
        byte_tokenizer,  # transformers would import Triton
        noisy_copy,
        tiny,
    )

    root, tokenizer = tmp_path_factory.mktemp("checkpoints"), byte_tokenizer()
    target = tiny(vocab_size=len(tokenizer), num_hidden_layers=1)
    for name, model in {"target": target, "draft": noisy_copy(target)}.items():
        model.save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
    return root


@pytest.fixture
def run(capsys, checkpoints, monkeypatch):
    """Runs the command in this process. Gives its exit status, its output and its messages."""
    monkeypatch.chdir(checkpoints)

    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, arguments)))
        return ending.value.code, *capsys.readouterr()

    return run
