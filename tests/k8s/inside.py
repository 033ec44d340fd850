"""The client of the cluster test. It runs in a pod, reads its job's arguments from stdin, and prints a report."""

import base64
import io
import itertools
import json
import os
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from twinlens import Client
from twinlens.probes import PHOTOS, TEXTS

# The probes are all much further apart than this, so a swapped vector fails too.
LEAST_COSINE = 0.995
LONGEST_LOAD_SECONDS, MOST_REQUESTS = 900, 200_000
STOP = Path("/tmp/stop")
ITEMS = [*(photo.read_bytes() for photo in PHOTOS), *TEXTS]


def answers(client):
    ranking = client.rank(ITEMS[2], TEXTS)
    return {
        "fingerprint": client.info().fingerprint,
        "vectors": client.encode(ITEMS).tolist(),
        "best": ranking[0].index,
        "cosines": [match.cosine for match in sorted(ranking, key=lambda match: match.index)],
    }


def over_http(items):
    inputs = [
        item if isinstance(item, str) else f"data:image/jpeg;base64,{base64.b64encode(item).decode()}"
        for item in items
    ]
    headers = {"Authorization": os.environ["TWINLENS_API_KEY"], "Content-Type": "application/json"}
    body = json.dumps({"input": inputs}).encode()
    request = urllib.request.Request("http://twinlens:51001/v1/embeddings", body, headers)
    with urllib.request.urlopen(request, timeout=90) as reply:
        return np.array([each["embedding"] for each in json.load(reply)["data"]])


def load(client, vectors):
    """Two gRPC callers on one connection and an HTTP caller, with no pause and no retry, until STOP exists."""
    vectors, numbers = np.array(vectors), itertools.count()
    deadline = time.monotonic() + LONGEST_LOAD_SECONDS
    failures, cosines, waits = [], [], []

    def call(encode):
        while not STOP.exists() and time.monotonic() < deadline and (number := next(numbers)) < MOST_REQUESTS:
            chosen = [number % len(PHOTOS), len(PHOTOS) + number % len(TEXTS)]
            started = time.monotonic()
            try:
                got = encode([ITEMS[index] for index in chosen])
                cosines.append(float((got * vectors[chosen]).sum(axis=1).min()))
            except Exception as error:
                failures.append(repr(error))
                time.sleep(0.2)
            waits.append(time.monotonic() - started)
        return STOP.exists()

    with ThreadPoolExecutor(3) as callers:
        lasted = callers.map(call, [client.encode, client.encode, over_http])
        print("started", flush=True)
    return {
        "lasted": all(lasted),
        "requests": len(waits),
        "failures": failures,
        "wrong": sum(not cosine >= LEAST_COSINE for cosine in cosines),
        "least_cosine": min(cosines, default=0),
        "longest_seconds": max(waits),
    }


def send(client, kind, count):
    """Items that all differ, so that none is answered as a repeat."""
    if kind == "text":
        items = [f"a photo of {number} cats on a sofa" for number in range(count)]
    else:
        size, file = {"small": (640, 480), "large": (4000, 3000)}[kind], io.BytesIO()
        Image.open(PHOTOS[0]).resize(size).save(file, "JPEG", quality=90)
        items = [file.getvalue() + str(number).encode() for number in range(count)]
    return len(client.encode(items))


if __name__ == "__main__":
    job = {"answers": answers, "load": load, "send": send}[sys.argv[1]]
    with Client("grpc://twinlens:51000", retry_for=0, timeout=90) as connection:
        print(json.dumps(job(connection, **json.load(sys.stdin))))
