"""A dump as one HTML page that loads nothing and runs nothing."""

from importlib.resources import files

import jinja2

from specfx.backend.dump import drawing, listings
from specfx.backend.dump.records import Dump, GraphDump, Pass
from specfx.backend.dump.summary import PREDICTION, prediction_tables, summaries_of

_LAYOUTS = {
    "replicated": "equal on every rank",
    "tokens": "a shard of the tokens",
    "partial": "awaiting a sum",
    "varying": "different on each rank",
    "unknown": "not known",
}


def _new_in(graph: GraphDump, stage: Pass) -> set[str]:
    """The names of the ops that a pass added or changed."""
    before = graph.before(stage) or stage
    known = {(each.name, each.type) for each in before.operations}
    return {each.name for each in stage.operations if (each.name, each.type) not in known}


def page_of(dump: Dump) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(
        (files("specfx.backend.dump") / "page.html").read_text("utf-8")
    )
    return template.render(
        dump=dump,
        summaries=list(summaries_of(dump.graphs)),
        predictions={PREDICTION: prediction_tables(dump.prediction)} if dump.prediction else {},
        layouts=_LAYOUTS,
        drawing=drawing,
        listings=listings,
        new_in=_new_in,
    )
