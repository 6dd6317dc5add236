import pytest
from services import database, postgres, redis  # noqa: F401


@pytest.fixture
def cluster(database, redis):  # noqa: F811
    return {"cluster": {"database": database, "redis": redis.url}}
