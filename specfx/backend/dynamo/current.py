"""What Dynamo knows of the frame that it is compiling."""

import re
import traceback
from typing import Any

from torch._dynamo import convert_frame, eval_frame

from specfx.backend.dynamo.frames import current_translator
from specfx.ir.graph import is_torchs


def current_compilation() -> object | None:
    """An object that stands for the `torch.compile` call whose graph is being compiled."""
    translator = current_translator()
    return None if translator is None else translator.output.compiler_fn


def frame_scope() -> dict[str, Any]:
    """The variables of the frame being compiled, under the names that Dynamo's sources use."""
    translator = current_translator()
    return {} if translator is None else {"L": translator.f_locals, "G": translator.f_globals}


def is_outermost_frame() -> bool:
    """Whether the frame being compiled is the call's first, and not one behind a graph break."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)]
    converting = [index for index, file in enumerate(files) if file == convert_frame.__file__]
    callers = files[converting[-1] + 1 :] if converting else []
    first = next(
        (file for file in callers if not is_torchs(file) or file == eval_frame.__file__), None
    )
    return first in (None, eval_frame.__file__)


def frame_place() -> str:
    """Such as `forward@12`: the function being compiled, and the line where this graph begins."""
    code = current_translator().f_code
    resumed = re.fullmatch(r"torch_dynamo_resume_in_(.+)_at_(\d+)", code.co_name)
    return "@".join(resumed.groups() if resumed else (code.co_name, str(code.co_firstlineno)))
