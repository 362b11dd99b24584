"""What happens when the interpreter exits, and in which order.

Our threads are daemons, because an idle one must not hold up the exit. So this module waits for the
work that has to finish. Each layer supplies its own step with `at_exit`.
"""

import atexit
import contextlib
from collections.abc import Callable
from typing import Literal, get_args

from aiotensor._base import _core

# The steps run from top to bottom.
Step = Literal[
    "xla",  # wait for a running compile or execution
    "downloads",  # wait for those that `download` started, which need the next step's threads
    "calls",  # drop the queued calls of every worker, and wait for the running ones
    "blocks",  # stop the batchers and pipelines that are still open
    "callbacks",  # run the pending callbacks, which the steps above may have registered
    "threads",  # from here on, a thread of ours that would abort the process sleeps instead
]

EXIT_GRACE = 2.0  # seconds for which a step waits for work that may never end

_actions: dict[Step, Callable[[], None]] = {"threads": _core.park_adopted_threads}


def at_exit(step: Step, action: Callable[[], None]) -> None:
    """Makes `action` the exit's `step`."""
    _actions[step] = action


def run_before_other_libraries(step: Step) -> None:
    """Moves `step` ahead of every exit hook that has been registered so far."""
    atexit.register(_run, step)


def _run(step: Step) -> None:
    action = _actions.pop(step, None)
    if action is not None:
        action()


@atexit.register
def _run_all() -> None:
    # An exit stack runs the later steps even if Ctrl-C interrupts an earlier one.
    with contextlib.ExitStack() as stack:
        for step in reversed(get_args(Step)):
            stack.callback(_run, step)
