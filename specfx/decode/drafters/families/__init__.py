"""The families of heads. Each file has a family's network and the readers of its formats."""

from specfx.decode.drafters.families import dflash, eagle, mtp

# A checkpoint belongs to the first that detects it.
FAMILIES = {each.name: each for each in (dflash.DFLASH, eagle.EAGLE3, mtp.MTP, eagle.EAGLE1)}
