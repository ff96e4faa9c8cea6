"""Build the CPU kernels for each instruction set of this machine, side by side."""

import multiprocessing
from itertools import product

from specfx.ir.comm import link
from specfx.lowering.cpu import build
from tests.support.targets import INSTRUCTION_SETS, ready


def build_for(library, name):
    with ready(name):
        build.load_library(library)


if __name__ == "__main__":
    link.library()
    names = [name for name, (_, is_available) in INSTRUCTION_SETS.items() if is_available]
    with multiprocessing.get_context("fork").Pool(len(names)) as pool:
        pool.starmap(build_for, product(build.LIBRARIES, names), chunksize=1)
