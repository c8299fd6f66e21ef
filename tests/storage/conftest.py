import pytest

from h5feed_server.store import retries, services


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(retries, "TIMEOUT", 0.3)
    monkeypatch.setattr(retries, "_FIRST_BACK_OFF", 0.001)


@pytest.fixture
def few_tries(monkeypatch, impatient):
    monkeypatch.setattr(services, "_RETRY_OPENING_FOR", 0)
    monkeypatch.setattr(services, "_RETRY_READS_FOR", 0)
