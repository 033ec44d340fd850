"""On a decoder's path, this makes a PNG that ends in a cue crash or hang it, as a bug in a C library would."""

import os
import sys
import time

if "twinlens.inputs.decoder_main" in sys.orig_argv:
    from PIL.PngImagePlugin import PngImageFile

    _open = PngImageFile._open

    def _open_on_cue(self):
        data = self.fp.getvalue()
        if data.endswith(b"crash"):
            os.kill(os.getpid(), 11)
        time.sleep(3600 * data.endswith(b"hang"))
        _open(self)

    PngImageFile._open = _open_on_cue
