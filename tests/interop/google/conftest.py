import pytest

from tests.support.google_fakes import FakeLogging, FakeMonitoring


@pytest.fixture
def server():
    with FakeLogging() as fake:
        yield fake


@pytest.fixture(params=["http", "grpc"])
def either_server(request):
    with FakeLogging(use_grpc=request.param == "grpc") as fake:
        yield fake


@pytest.fixture
def monitoring():
    with FakeMonitoring() as fake:
        yield fake


@pytest.fixture
def no_credentials(monkeypatch, tmp_path):
    for name in ("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_CLOUD_PROJECT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))


@pytest.fixture
def undetected(monkeypatch):
    """Google's own packages detect their resource at a fixed address, which no setting redirects."""
    from google.cloud.logging_v2 import Resource

    for module in ("logger", "client", "handlers.handlers"):
        target = __import__(f"google.cloud.logging_v2.{module}", fromlist=["_"])
        monkeypatch.setattr(target, "detect_resource", lambda *_, **__: Resource("global", {}))
