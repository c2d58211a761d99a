"""Find where a model has tried to call a tool, in markup that does not parse."""

import re

from mlxtune.generation.tool_calls import _formats

_UNTAGGED_CALL = re.compile(r'\{\s*"name"\s*:\s*"[\w.-]+"\s*,\s*"(?:arguments|parameters)"\s*:')


def has_bad_call(content: str) -> bool:
    """Tell whether the start of a call is left in an answer whose good calls were taken out."""
    has_tag = any(form.start in content for form in _formats())
    return has_tag or bool(_UNTAGGED_CALL.search(content))
