import pytest

from cm2ray import s3, storage
from cm2ray.errors import UserError
from cm2ray.pipeline import lock
from cm2ray.pipeline.lock import Lock


@pytest.fixture(autouse=True)
def short_heartbeat_intervals(monkeypatch):
    monkeypatch.setattr(lock, "_HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(lock, "HEARTBEAT_TIMEOUT_SECONDS", 2)


def test_lock_rejects_second_driver_until_released(directory):
    second_directories = {"output": f"{directory}/b", "cache": f"{directory}/a"}
    with Lock({"output": f"{directory}/a"}) as first:
        with pytest.raises(UserError, match=r"cache: another run is using .*/a \(process \d+ on"):
            Lock(second_directories).__enter__()
        first.require_ownership()
    with Lock(second_directories):
        assert len(list(storage.list_files(directory))) == 2
    assert not list(storage.list_files(directory))


def test_stale_lock_is_taken_over_and_previous_owner_raises(directory):
    stalled = Lock({"output": directory}).__enter__()
    stalled._released.set()
    stalled._heartbeat_thread.join()
    with Lock({"output": directory}) as successor:
        with pytest.raises(UserError, match="another run"):
            stalled.require_ownership()
        stalled.__exit__()
        successor.require_ownership()


def test_create_exclusively_raises_if_file_exists(directory):
    storage.create_exclusively(f"{directory}/a", b"first")
    with pytest.raises(FileExistsError):
        storage.create_exclusively(f"{directory}/a", b"second")
    assert storage.read_bytes(f"{directory}/a") == b"first"


def test_credential_errors_name_cause_without_printing_secret(bucket, cli, monkeypatch):
    status, output, errors = cli("continual", "output=s3://key:se/cret@bucket/a")
    assert status == 2 and "must not hold credentials" in errors and "cret" not in output + errors
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    s3.get_client.cache_clear()
    try:
        status, _, errors = cli("continual", f"output={bucket}/a")
    finally:
        s3.get_client.cache_clear()
    assert status == 2 and "check the S3 credentials" in errors and "not-the-secret" not in errors
