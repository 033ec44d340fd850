"""A fast replica and one ten times slower, alone and together. Meant for --model random-tiny."""

import threading
import time
from itertools import islice
from typing import Any

from benchmarks.setup import Setup, seconds_taken
from twinlens import Client
from twinlens.executors import Encode
from twinlens.inference.batcher import Batcher
from twinlens.probes import workload

# Back ends serve as labels here: the delay stands in for a device that does not share the processor.
SECONDS_PER_ITEM = {"openvino:CPU": 0.02, "onnxruntime:cpu": 0.2}


class PacedEncode(Encode):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        stage: Any = self.stage
        device, pace = threading.Lock(), SECONDS_PER_ITEM[stage.status()["device"].split()[0]]
        encode = stage._towers["image"].value.encode

        def paced(tower: Any, batch: Any, *, alone: bool) -> Any:
            vectors = encode(tower, batch, alone=alone)
            with device:
                time.sleep(pace * len(batch))
            return vectors

        stage._towers["image"].value.encode = paced
        stage._batcher = Batcher(stage.status()["batch"], 2)


def run(setup: Setup) -> list[dict[str, Any]]:
    rates = {}
    fast, slow = SECONDS_PER_ITEM
    for name, backends in {"fast": [fast], "slow": [slow], "both": [fast, slow]}.items():
        count = round(3 * setup.seconds * sum(1 / SECONDS_PER_ITEM[backend] for backend in backends))
        photos = list(islice(workload.photos(setup.photos), count))
        with (
            setup.server(setup.flow_with(PacedEncode), f"--backend={','.join(backends)}") as server,
            Client(server.grpc) as client,
        ):
            rates[f"{name}, images/s"] = count / seconds_taken(client.encode, photos)
    alone_fast, alone_slow, both = rates.values()
    return [rates | {"both, % of the sum": 100 * both / (alone_fast + alone_slow)}]
