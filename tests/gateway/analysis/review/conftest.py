import pytest

from callgate_gateway.analysis.review.story import read_story
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.config.state_location import STATE_FOLDER


@pytest.fixture
def reading():
    """Calls a function of the package on a gateway's log."""

    def reading(gateway, function, *arguments, **options):
        with AuditReader(gateway.folder / STATE_FOLDER) as log:
            return function(log, *arguments, **options)

    return reading


@pytest.fixture
def story(reading):
    return lambda gateway, run="r", **options: reading(gateway, read_story, "alice", run, **options)
