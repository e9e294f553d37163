import pytest

from pumice.storage import save_cache, write_atomically


def test_a_failed_write_leaves_nothing_behind(tmp_path):
    write_atomically(tmp_path / "file", b"old")
    write_atomically(tmp_path / "file", b"new")
    (tmp_path / "folder").mkdir()
    with pytest.raises(OSError):
        write_atomically(tmp_path / "folder", b"data")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "folder"]
    assert (tmp_path / "file").read_bytes() == b"new"


def test_a_cache_that_cannot_be_written_is_reported_once(tmp_path, monkeypatch, caplog):
    (folder := tmp_path / "cache").write_text("a file is in the way")
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(folder))
    for name in "abc":
        save_cache(folder / "device" / name, b"")
    assert len(caplog.messages) == 1 and str(folder) in caplog.text
