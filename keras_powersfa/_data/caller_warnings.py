"""Warnings that are attributed to the calling line in user code."""

import inspect
import traceback
import warnings

_LIBRARY_PACKAGES = ("keras_powersfa", "keras", "sklearn", "mdp")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Call `warnings.warn` with the `stacklevel` of the first frame outside `_LIBRARY_PACKAGES`.

    Python shows a warning once per source line. Attributed to a line in this package, it would
    be suppressed for all call sites but the first.
    """
    stack_level = 0
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        stack_level += 1
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARY_PACKAGES:
            break
    warnings.warn(message, category, stacklevel=stack_level)
