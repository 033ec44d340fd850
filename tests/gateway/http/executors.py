import asyncio

from twinlens.executors import Preprocess
from twinlens.wire.requests import docs_of

HOLD = "hold"


class HoldingPreprocess(Preprocess):
    """Never finishes a call that has the text HOLD, so that its request keeps its room until it is cancelled."""

    async def process(self, request):
        if any(doc.text == HOLD for doc in docs_of(request)):
            await asyncio.Event().wait()
        await super().process(request)
