"""Finds the Python frames of stepscope's that some code runs."""

import contextlib
import os
import sys

import stepscope

_OURS = os.path.dirname(stepscope.__file__)


class Frames(list):
    """The names of those that began between `start` and `stop`."""

    def start(self):
        def note(frame, event, _):
            if event == "call" and frame.f_code.co_filename.startswith(_OURS):
                self.append(frame.f_code.co_name)

        sys.setprofile(note)

    def stop(self):
        sys.setprofile(None)


@contextlib.contextmanager
def our_frames():
    frames = Frames()
    frames.start()
    try:
        yield frames
    finally:
        frames.stop()
