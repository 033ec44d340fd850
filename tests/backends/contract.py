"""What every back end must do. Each back end's tests call `check_backend` on one that they opened."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np


def check_backend(backend, model, tower, *, least_cosine=0.9999):
    """Hold an open back end against the model's fp32 reference vectors, then close it."""
    inputs, expected = model.reference(tower)

    def check(first, size, alone=False):
        items = (first + np.arange(size)) % len(inputs)
        batch = inputs[items]
        output = backend.run(batch, alone=alone)
        assert output.dtype == np.float32
        assert output.shape == (size, model.spec.dimensions)
        assert np.array_equal(batch, inputs[items]), "the input was changed"
        cosines = (output * expected[items]).sum(1) / np.linalg.norm(output, axis=1)
        assert cosines.min() >= least_cosine, f"batch of {size}: {cosines}"
        return output

    try:
        sizes = backend.batch_sizes
        assert sizes[0] >= 1
        assert list(sizes) == sorted(set(sizes))
        assert backend.concurrency >= 1
        assert backend.description

        first = check(0, sizes[0])
        kept = first.copy()
        for size in sizes:
            check(1, size)
            check(2, size, alone=True)
        assert np.array_equal(first, kept), "a later call overwrote an earlier result"

        # More callers than it takes at once: each must get its own answer.
        callers = backend.concurrency + 2
        with ThreadPoolExecutor(callers) as pool:
            list(pool.map(lambda i: check(i, sizes[i % len(sizes)], alone=i % 3 == 0), range(3 * callers)))
    finally:
        backend.close()
