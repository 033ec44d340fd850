import json

from tests.fixtures.servers import run_twinlens


def test_bench_times_inputs_that_never_repeat(server):
    def encoded(kind):
        return server.metric("twinlens_items_total", stage="encode", kind=kind)

    before = {kind: encoded(kind) for kind in ("image", "text")}
    run = run_twinlens("bench", "--server", server.grpc, "--seconds=0.1", "--json")
    figures = json.loads(run.stdout)
    for kind, count in before.items():
        # No repeat was merged or cached: the device saw each timed item, and the 31 that warm up and go alone.
        assert encoded(kind) - count == figures[kind]["items"] + 31
        assert figures[kind]["per_second"] > 0
