"""Put a speculating `generate` on one model, and take it off again."""

import warnings
from functools import cached_property, partial
from typing import Any, TypeVar

from torch import nn

from specfx.backend.compiled import unwrapped
from specfx.decode.drop_in.decoding import decode
from specfx.decode.drop_in.obstacles import (
    ARGUMENTS,
    Obstacle,
    check_arguments,
    check_model,
    stop_strings_of,
)
from specfx.decode.results import Stats
from specfx.decode.speculator import Speculator, is_busy
from specfx.errors import ArgumentError, SpecfxWarning
from specfx.parallel.meshes import grid_of

_Model = TypeVar("_Model")
_OF_ONE_DRAFTER = ("draft_taps", "draft_flags", "draft_max_len")


def speculate(model: _Model, draft: Any = "ngram", **arguments: Any) -> _Model:
    """Make this model's `generate` speculate, and return the model. `restore` undoes it.

    The other arguments are a `Speculator`'s. A call that specfx cannot serve, such as a beam
    search, runs the original `generate`, with one warning for each reason.
    """
    own = unwrapped(model)
    if not isinstance(own, nn.Module) or not hasattr(own, "generate"):
        kind = type(own).__name__
        raise ArgumentError(f"speculate takes a loaded model that has generate(), not {kind}")
    if (mesh := arguments.get("mesh")) is not None and grid_of(mesh).pp:
        raise ArgumentError("speculate has no pipeline stages; use a Speculator for those")
    before = vars(own).get("generate")
    restore(own)
    try:
        generate = SpeculativeGenerate(own, draft, arguments)
        generate.speculator  # noqa: B018 (so that whatever is refused is refused now)
    except BaseException:
        vars(own).update({"generate": before} if before else {})
        raise
    # Only now, since sharding gives the model another `generate`.
    generate.replaced = vars(own).get("generate")
    vars(own)["generate"] = generate
    return model


def restore(model: _Model) -> _Model:
    """Give a model its own `generate` back, and return it. Any other model is left as it is."""
    attributes = getattr(unwrapped(model), "__dict__", {})
    if isinstance(generate := attributes.get("generate"), SpeculativeGenerate):
        del attributes["generate"]
        attributes.update({"generate": generate.replaced} if generate.replaced else {})
    return model


class SpeculativeGenerate:
    """Lets transformers prepare each call as always, and takes the place of its loop."""

    def __init__(
        self, model: Any, draft: Any, arguments: dict[str, Any], replaced: Any = None
    ) -> None:
        self._model, self._draft, self._arguments = model, draft, arguments
        self.replaced = replaced  # a `generate` that the instance had
        self.stats: Stats | None = None  # of the last call, unless the original ran it
        self._assisted: tuple[Any, Speculator] | None = None
        self._said: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model must speculate for itself.
        return SpeculativeGenerate, (self._model, self._draft, self._arguments, self.replaced)

    @cached_property
    def speculator(self) -> Speculator:
        return self._speculator_with(self._draft, self._arguments)

    @property
    def __wrapped__(self) -> Any:
        """The original. By this name, `inspect` finds its signature."""
        return self.replaced or type(self._model).generate.__get__(self._model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._speculate(args, dict(kwargs))
        except Obstacle as obstacle:
            reason, self.stats = str(obstacle), None
        if reason not in self._said:
            self._said.add(reason)
            message = f"specfx: generate() runs without speculation when {reason}"
            warnings.warn(message, SpecfxWarning, stacklevel=2)
        return self.__wrapped__(*args, **kwargs)

    def _speculate(self, args: tuple[Any, ...], given: dict[str, Any]) -> Any:
        if self.replaced:
            raise Obstacle("the model has been given a generate() of its own")
        if len(args) > len(ARGUMENTS) or given.keys() & ARGUMENTS[: len(args)]:
            return self.__wrapped__(*args, **given)  # for its own error
        given.update(zip(ARGUMENTS, args, strict=False))
        check_model(self._model)
        check_arguments(self._model, given)
        speculator = self._speculator_for(given.pop("assistant_model", None))
        if is_busy(speculator):
            raise Obstacle("it is called from within another generate()")
        # transformers hands none of these to a loop of ours, and would itself miss the tokenizer.
        streamer, stops = given.pop("streamer", None), stop_strings_of(self._model, given)
        given.pop("custom_generate", None)
        loop = partial(decode, speculator, streamer, stops, bool(given.get("logits_processor")))

        def custom_generate(model: Any, input_ids: Any, **prepared: Any) -> Any:
            output, self.stats = loop(input_ids, **prepared)
            return output

        first = [given.pop("inputs")] if "inputs" in given else []
        return self.__wrapped__(*first, **given, custom_generate=custom_generate)

    def _speculator_for(self, assistant: Any) -> Speculator:
        """An `assistant_model` drafts in place of `draft`. The latest one's graphs are kept."""
        if assistant is None or assistant is self._draft:
            return self.speculator
        if self._assisted is None or self._assisted[0] is not assistant:
            shared = {k: v for k, v in self._arguments.items() if k not in _OF_ONE_DRAFTER}
            try:
                self._assisted = assistant, self._speculator_with(assistant, shared)
            except ArgumentError as error:
                raise Obstacle(f"its assistant_model cannot draft ({error})") from error
        self._assisted[1].reuse = self.speculator.reuse
        return self._assisted[1]

    def forget(self) -> None:
        """As `Speculator.forget`, also of what an `assistant_model` has drafted for."""
        for speculator in (self.speculator, *(self._assisted or ())[1:]):
            speculator.forget()

    def _speculator_with(self, draft: Any, arguments: dict[str, Any]) -> Speculator:
        """A drafter that is named is loaded where the model is."""
        is_named = draft is not None and not isinstance(draft, nn.Module)
        beside = {"device": self._model.device} if is_named else {}
        return Speculator(self._model, draft, **beside | arguments)
