"""A decoder's process. Its standard input is a socket that brings its settings, and then pictures."""

import math
import os
import pickle
import signal
import socket
import time
from contextlib import suppress
from typing import Any

import numpy as np

from twinlens.inputs.images import ImagePreprocessor, raise_pillow_limit
from twinlens.inputs.limits import HeavyImage
from twinlens.inputs.previews import Previewer
from twinlens.inputs.spec import ImageSpec, Preview, SharedImage
from twinlens.system.allocator import keep_buffers_on_the_heap
from twinlens.system.logs import as_service_error
from twinlens.wire.errors import Code, ServiceError

# Of several pictures, those that are not begun by then are left, so that other callers get their turn.
_TURN_SECONDS = 0.05


def main() -> None:
    keep_buffers_on_the_heap(cores=1)
    owner = socket.socket(fileno=0).makefile("rwb")
    spec, max_pixels, timeout, light_only, card = pickle.load(owner)
    raise_pillow_limit(max_pixels)
    images = ImagePreprocessor(spec, max_pixels)

    def outcome(source: Any) -> object:
        nonlocal images
        # Ends a decoder that hangs after its owner has gone.
        signal.alarm(math.ceil(2 * timeout))
        try:
            if source is None:
                images = _on_the_card(spec, max_pixels, card)
                return None
            if isinstance(source, SharedImage):
                source.pixels.write(images.from_bytes(source.file.read(), light_only=light_only).data)
                return None
            if isinstance(source, bytes):
                return images.from_bytes(source, light_only=light_only)
            if isinstance(source, Preview):
                jpeg = Previewer(source.side, max_pixels).jpeg(source.data, light_only=light_only)
                return np.frombuffer(jpeg, np.uint8)
            return images.from_array(source)
        except HeavyImage:
            return HeavyImage()
        except Exception as error:
            return as_service_error(error, "preprocess")
        finally:
            signal.alarm(0)

    while True:
        sources, outcomes, until = pickle.load(owner), [], time.monotonic() + _TURN_SECONDS
        for source in sources:
            outcomes.append(outcome(source))
            if time.monotonic() > until:
                break
        pickle.dump(outcomes, owner, protocol=5)
        owner.flush()


def _on_the_card(spec: ImageSpec, max_pixels: int, card: str) -> ImagePreprocessor:
    try:
        from twinlens.inputs.card_images import CardPreprocessor

        (images := CardPreprocessor(spec, max_pixels, card)).verify()
    except Exception as error:
        raise ServiceError(Code.SETUP, str(error)) from None
    return images


if __name__ == "__main__":
    with suppress(EOFError, OSError, pickle.UnpicklingError):
        main()
    os._exit(0)
