"""Names the line of the user's code behind an operation."""

import linecache
import site
import sysconfig
from pathlib import Path
from typing import Any

_LIBRARIES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    str(Path(__file__).parents[1]),
)


def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "site-packages" in file


def defined_by_library(jaxpr: Any) -> bool:
    """Whether this is a library's jitted function, whose trace may be cached from another line."""
    return _is_library((jaxpr.debug_info.func_src_info or "").partition(" at ")[2])


def user_line(equation: Any) -> str | None:
    traceback = equation.source_info.traceback
    for frame in traceback.frames if traceback else []:
        if not _is_library(frame.file_name):
            code = linecache.getline(frame.file_name, frame.line_num).strip()
            return f"{frame.file_name}:{frame.line_num}" + (f"\n    {code}" if code else "")
    return None
