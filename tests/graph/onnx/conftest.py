import pytest

import trinn.sync


@pytest.fixture(scope="module")
def cpu_runtime():
    with trinn.sync.open_runtime(backends=["cpu", "reference"]) as runtime:
        yield runtime
