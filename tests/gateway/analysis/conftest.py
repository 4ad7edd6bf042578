from contextlib import closing

import pytest

from callgate_gateway.audit.shipping import ship
from callgate_gateway.audit.sources import database_class


@pytest.fixture(params=["sqlite", "postgres"])
def fleet_log(request):
    """Ships a gateway's log, and gives the settings that read it there. For SQLite there are none."""
    if request.param == "sqlite":
        return lambda _: {}
    server = request.getfixturevalue("postgres")
    database = server.url(server.new_database())

    def fleet_log(gateway):
        with closing(database_class()(database, writable=True)) as target:
            ship(gateway.state_folder, target)
        return {"audit": {"database": database}}

    return fleet_log
