"""Stands in for a signal handler that raises, at each place where Python could run one."""

import itertools
import os
import sys

import fastdl

PACKAGE = os.path.dirname(fastdl.__file__)


class Interrupted(BaseException):
    pass


def at_every_bytecode(make, action, snapshot):
    """Interrupts `action(make())` at each bytecode of fastdl in turn.

    What the handler sees, and what it leaves behind, must be the state before or after the action.
    """

    def describe(subject):
        return repr(snapshot(subject))

    finished = make()
    whole_states = {describe(finished)}
    action(finished)
    whole_states.add(describe(finished))
    for place in itertools.count():
        subject = make()
        seen = interrupt(action, subject, place, describe)
        if seen is None:
            return
        assert {seen, describe(subject)} <= whole_states


def interrupt(action, subject, place, handler):
    """Returns what the handler returned, or None if the action ended before that place."""
    places, results = itertools.count(), []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(places) == place:
            results.append(handler(subject))
            raise Interrupted
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action(subject)
    except Interrupted:
        return results[0]
    finally:
        sys.settrace(previous)
    return None
