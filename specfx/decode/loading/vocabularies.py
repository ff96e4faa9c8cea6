"""Check that a drafter's token ids are its target's."""

from typing import Any

from specfx.decode.loading.checkpoints import Checkpoint
from specfx.errors import ArgumentError


class VocabularyError(ArgumentError):
    """A drafter's token ids are not its target's."""


def check_same_tokens(target: Checkpoint, tokenizer: Any, draft: Checkpoint) -> None:
    """A drafter with other token ids would leave the text right, and only ever be rejected."""
    advice = 'use a drafter of the target\'s family, or "ngram"'
    theirs = draft.tokenizer() if tokenizer is not None else None
    if theirs is None:
        sizes = [checkpoint.config.get_text_config().vocab_size for checkpoint in (draft, target)]
        if sizes[0] != sizes[1]:
            raise VocabularyError(
                f"the drafter's vocabulary has {sizes[0]} tokens and the target's {sizes[1]}, and "
                f"there is no pair of tokenizers to show that their ids agree; {advice}"
            )
        return
    # Base and chat models of one family differ in their added tokens, which does no harm.
    added = {*tokenizer.get_added_vocab().values(), *theirs.get_added_vocab().values()}
    ours, others = ({i: t for t, i in each.get_vocab().items()} for each in (tokenizer, theirs))
    for index in sorted(ours.keys() & others.keys() - added):
        if ours[index] != others[index]:
            raise VocabularyError(
                f"the drafter has another tokenizer: id {index} is {others[index]!r} to it and "
                f"{ours[index]!r} to the target; {advice}"
            )
