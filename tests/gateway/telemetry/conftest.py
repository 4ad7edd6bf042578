import pytest

from tests.support.http_service import http_service


@pytest.fixture
async def receiver():
    async with http_service() as service:
        yield service
