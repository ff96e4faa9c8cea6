"""A family of heads is one entry in the registry, and nothing else knows its name."""

from dataclasses import replace

import pytest

import specfx
from specfx.decode.drafters.families import FAMILIES
from specfx.decode.drafters.family import Hints
from tests.support.head_pairs import assert_drafts_as, load
from tests.support.heads import DFlash, Eagle3
from tests.support.models import tiny

pytestmark = pytest.mark.usefixtures("no_grad")


def register_twin_of(name, monkeypatch):
    """A family that reads the same tensors under another name."""
    original = FAMILIES[name]

    def read(found):
        return replace(original.read_speculators(found), family=twin)

    twin = replace(original, name="twin", hints=Hints(("twin",)), read_speculators=read)
    monkeypatch.setitem(FAMILIES, "twin", twin)


@pytest.mark.parametrize(("name", "make"), [("eagle3", Eagle3), ("dflash", DFlash)])
def test_a_new_family_is_refused_until_it_is_registered(name, make, monkeypatch, tmp_path):
    head = make("speculators")
    head.config["speculators_model_type"] = "twin"
    with pytest.raises(specfx.ArgumentError, match=r"twin drafters .* are not supported"):
        load(head, tmp_path)
    register_twin_of(name, monkeypatch)
    speculator = load(head, tmp_path)
    assert speculator.wiring.kind == "twin"
    assert_drafts_as(speculator, head)


def test_a_familys_name_is_a_contract(monkeypatch):
    register_twin_of("eagle3", monkeypatch)
    bindings = specfx.bind_weights(tiny(), tiny(), "twin")
    assert [each.action for each in bindings] == ["borrowed", "borrowed"]
