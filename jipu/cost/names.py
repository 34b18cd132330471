"""Names an op's place in the model with the user's own words."""

from __future__ import annotations

from jipu import compat
from jipu.errors import encodable, is_users_file
from jipu.ir.ops import Origin

_NOT_THE_USERS = "jipu.stage[", "jipu.remove_stages[", "rematted_computation"
_FUNCTIONS = 2  # a helper such as `dense` says little without its caller


def layer_name(origin: Origin) -> str:
    """Returns the named scopes around an op or, with none, the user's innermost functions."""
    scopes = (name for name in origin.scope.split("/") if not name.startswith(_NOT_THE_USERS))
    if path := "/".join(filter(None, scopes)):
        return encodable(path)
    codes = (code for code, _ in compat.call_sites(origin.traceback))
    names = [c.co_name for c in codes if is_users_file(c.co_filename) and c.co_name[0] != "<"]
    return "/".join(names[-_FUNCTIONS:])
