from contextlib import closing

import numpy as np
import pytest

from tests.fixtures.databases import PASSWORD
from twinlens.index import Owner, Record
from twinlens.index import postgres as module
from twinlens.wire.errors import ServiceError

pytestmark = pytest.mark.postgres
OWNER = Owner("tiny", "abc", 3)


@pytest.mark.parametrize(
    ("password", "cause"),
    [
        ("secret", "authentication failed"),
        *((each, "cannot read") for each in ("se%zcret", "a@secret", "1/secret")),
    ],
)
def test_a_wrong_password_is_never_quoted(postgres, password, cause):
    with pytest.raises(ServiceError, match=cause) as raised:
        module.PostgresStore(postgres.url("postgres").replace(PASSWORD, password), OWNER)
    assert "cret" not in str(raised.value)


def test_a_crash_of_the_database_loses_nothing_and_needs_no_restart_here(postgres, monkeypatch):
    monkeypatch.setattr(module, "_CONNECT_SECONDS", 2)
    with closing(module.PostgresStore(postgres.new_database(), OWNER)) as store:
        store.put([Record("a", np.ones(3), {})])
        postgres.crash()
        try:
            with pytest.raises(ServiceError, match="the index's database") as raised:
                store.get("a")
        finally:
            postgres.start()
        assert raised.value.retryable
        store._pool.timeout = 60
        assert store.get("a")
