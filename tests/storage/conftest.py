import uuid

import pytest

from tests.support.stores import Store, azure_emulator, gcs_emulator


@pytest.fixture(scope="session")
def gcs(tmp_path_factory):
    with gcs_emulator(tmp_path_factory.mktemp("gcs")) as bucket:
        yield bucket


@pytest.fixture(scope="session")
def azure(tmp_path_factory):
    with azure_emulator(tmp_path_factory.mktemp("azure")) as container:
        yield container


@pytest.fixture(
    params=[
        "disk",
        pytest.param("s3", marks=pytest.mark.s3),
        pytest.param("gcs", marks=pytest.mark.slow),
        pytest.param("azure", marks=pytest.mark.slow),
    ]
)
def store(request, tmp_path):
    """An empty folder on each kind of storage in turn."""
    if request.param == "disk":
        return Store(str(tmp_path / "store"))
    server = request.getfixturevalue(request.param)
    if request.param == "s3":
        return Store(f"s3://{server.bucket()}/store", {"endpoint_url": server.endpoint})
    return server / uuid.uuid4().hex
