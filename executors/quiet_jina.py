"""Imports Jina without its side effects: it warns, changes the warning filters and takes over Ctrl-C."""

import signal
import threading
import warnings

_interrupt_handler, _format_warning = signal.getsignal(signal.SIGINT), warnings.formatwarning
with warnings.catch_warnings(record=True):
    import jina  # noqa: F401
warnings.formatwarning = _format_warning
if _interrupt_handler is not None and threading.current_thread() is threading.main_thread():
    signal.signal(signal.SIGINT, _interrupt_handler)
