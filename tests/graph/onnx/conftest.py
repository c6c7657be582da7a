import pytest

import trinn.sync


@pytest.fixture(scope="module")
def cpu_runtime():
    with trinn.sync.open_runtime(backends=["cpu", "reference"]) as runtime:
        yield runtime


@pytest.fixture(scope="module", params=["reference", "cpu", pytest.param("opencl", marks=pytest.mark.opencl)])
def compute(request):
    """Gives the outputs of a model as a list, with each backend first in turn."""
    if request.param == "opencl":
        request.getfixturevalue("opencl_device")

    def outputs(source, feeds):
        with runtime.load(source) as model:
            return list(model.run(feeds).values())

    with trinn.sync.open_runtime(backends=list(dict.fromkeys([request.param, "reference"]))) as runtime:
        yield outputs
