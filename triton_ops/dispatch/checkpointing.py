"""Makes a checkpoint's recomputation take the path that its forward pass took.

A non-reentrant checkpoint pairs the tensors that its two passes save by their order, and a kernel
saves other tensors than PyTorch's operators do. A hook, a mode or a backend that is present in only
one pass must therefore not change the choice between them.
"""

import collections
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

# The choices of each caller, by its key: per checkpoint frame, and per recomputation.
_recorded = weakref.WeakKeyDictionary[Any, dict[Hashable, list[Any]]]()
_remaining = weakref.WeakKeyDictionary[Any, dict[Hashable, Iterator[Any]]]()


def record_choice(frame: Any, key: Hashable, choice: object) -> None:
    _recorded.setdefault(frame, collections.defaultdict(list))[key].append(choice)


def replay_choice[Choice](frame: Any, recomputation: Any, key: Hashable, default: Choice) -> Choice:
    """Return the next choice that the forward pass of `frame` recorded for `key`, or `default`."""
    if (choices := _remaining.get(recomputation)) is None:
        recorded = _recorded.get(frame, {})
        choices = _remaining[recomputation] = {key: iter(calls) for key, calls in recorded.items()}
    return next(choices.get(key, iter(())), default)
