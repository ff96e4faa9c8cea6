"""The families of heads. Each file has a family's network and the readers of its formats."""

from specfx.decode.drafters.families import assistant, dflash, dflash2, dspark, eagle, mtp

# A checkpoint belongs to the first that detects it.
_IN_ORDER = (
    *(assistant.ASSISTANT, dspark.DSPARK, dflash2.DFLASH2, dflash.DFLASH),
    *(eagle.EAGLE3, mtp.MTP, eagle.EAGLE1),
)
FAMILIES = {each.name: each for each in _IN_ORDER}
