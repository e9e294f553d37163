import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pumice.errors import PumiceError
from pumice.models.sources import open_checkpoint

RANDOM = np.random.default_rng(0)
TENSORS = {f"blk.{i}.weight": RANDOM.normal(size=(3, 64)).astype(np.float32) for i in range(5)}
VALUES = {"text": "naïve", "flag": True, "ratio": 0.5, "count": -7, "words": ["a", "", "日本"], "ids": [1, -2, 3]}


def write(path, alignment=None, **split):
    writer = gguf.GGUFWriter(path, "llama", **split)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in VALUES.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in TENSORS.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read(tensor):
    data = bytearray(tensor.size)
    tensor.read_into(memoryview(data), 0)
    return bytes(data)


def assert_complete(checkpoint):
    assert {key: checkpoint.metadata[key] for key in VALUES} == VALUES
    assert {name: read(tensor) for name, tensor in checkpoint.tensors.items()} == {
        name: values.tobytes() for name, values in TENSORS.items()
    }


def refusal(path):
    with pytest.raises(PumiceError) as caught:
        open_checkpoint(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write(tmp_path_factory.mktemp("gguf") / "small.gguf")


@pytest.fixture
def shards(tmp_path):
    write(tmp_path / "model.gguf", split_max_tensors=2)
    return sorted(tmp_path.iterdir())


@pytest.mark.parametrize("alignment", [None, 1024])
def test_reads_what_the_gguf_package_writes(tmp_path, alignment):
    assert_complete(open_checkpoint(write(tmp_path / "model.gguf", alignment)))


def test_agrees_with_the_gguf_packages_reader(make_model):
    path = make_model("tiny-qwen3moe", "Q4_K_M")
    ours, theirs = open_checkpoint(path), gguf.GGUFReader(path)
    assert dict(ours.metadata) == {k: f.contents() for k, f in theirs.fields.items() if not k.startswith("GGUF.")}
    assert {name: (t.shape, t.type, read(t)) for name, t in ours.tensors.items()} == {
        t.name: (tuple(t.shape[::-1]), t.tensor_type, t.data.tobytes()) for t in theirs.tensors
    }


def test_threads_read_slices_of_one_tensor(tiny_model):
    tensor = open_checkpoint(tiny_model).tensors["output.weight"]
    out = memoryview(bytearray(tensor.size))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda at: tensor.read_into(out[at : at + 1001], at), range(0, tensor.size, 1001)))
    assert out == read(tensor)


def test_a_split_model_opens_by_any_shard_or_by_its_folder(shards):
    assert len(shards) == 3
    for path in [*shards, shards[0].parent]:
        assert_complete(open_checkpoint(path))


@pytest.mark.parametrize("missing", [0, 2])
def test_a_missing_shard_is_named(shards, missing):
    shards[missing].unlink()
    assert f"{shards[missing].name} does not exist" in refusal(shards[1])


def test_renamed_and_mixed_up_shards_are_refused(shards):
    shards[1].write_bytes(shards[2].read_bytes())
    assert "is not shard 2" in refusal(shards[0])
    assert "one shard of 3" in refusal(shards[0].rename(shards[0].with_name("renamed.gguf")))


def test_a_folder_needs_exactly_one_model(tmp_path):
    write(tmp_path / "mmproj-F16.gguf")
    assert "no .gguf" in refusal(tmp_path)
    write(tmp_path / "a.gguf")
    assert open_checkpoint(tmp_path).name == "a.gguf"
    write(tmp_path / "b.gguf")
    assert "a.gguf, b.gguf" in refusal(tmp_path)


def header(tensors, keys):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def string(text):
    return struct.pack("<Q", len(text)) + text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (b"GGUF" + struct.pack(">I", 3), "big-endian"),
        (b"GGUF" + struct.pack("<I", 1), "version 1"),
        (header(2**60, 0), "tensors (the limit"),
        (header(0, 2**60), "metadata keys (the limit"),
        (header(0, 1) + struct.pack("<Q", 2**63), "truncated or damaged"),
        (header(0, 1) + string(b"k") + struct.pack("<IIQ", 9, 8, 2**40), "items in one array"),
        (header(0, 1) + string(b"k") + struct.pack("<IIQQ", 9, 8, 2, 2**64 - 1), "truncated or damaged"),
        (header(0, 1) + string(b"k") + struct.pack("<IIQ", 9, 9, 1), "unknown type 9"),
        (header(0, 1) + string(b"general.alignment") + struct.pack("<II", 4, 0), "power of two"),
        (header(1, 0) + string(b"t\n") + struct.pack("<IQIQ", 1, 32, 999, 0), "unknown ggml type 999"),
        (header(1, 0) + string(b"t") + struct.pack("<IQIQ", 1, 33, 8, 0), "Q8_0 cannot hold"),
        (header(1, 0) + string(b"t") + struct.pack("<IQIQ", 1, 32, 0, 2**62), "does not start where"),
        (header(1, 0) + string(b"t") + struct.pack("<IQIQ", 1, 2**62, 0, 0), "is truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line_and_little_memory(tmp_path, content, message):
    (tmp_path / "bad.gguf").write_bytes(content)
    tracemalloc.start()
    try:
        assert message in refusal(tmp_path / "bad.gguf")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_file_cut_anywhere_is_refused(small, tmp_path):
    data = small.read_bytes()
    for size in [*range(1, 700), len(data) - 1]:
        (tmp_path / "cut.gguf").write_bytes(data[:size])
        assert "truncated" in refusal(tmp_path / "cut.gguf")


def test_a_file_cut_after_opening_is_an_error(tmp_path):
    path = write(tmp_path / "model.gguf")
    checkpoint = open_checkpoint(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(PumiceError, match="cut short"):
        read(checkpoint.tensors["blk.4.weight"])


EXTREMES = st.sampled_from([0, 1, 9, 2**31, 2**32 - 1, 2**63, 2**64 - 1]).map(struct.Struct("<Q").pack)


@settings(max_examples=1000, derandomize=True, deadline=None, database=None)
@given(edits=st.lists(st.tuples(st.integers(0, 560), st.binary(min_size=1, max_size=4) | EXTREMES), max_size=4))
def test_a_damaged_header_is_refused_or_wholly_readable(small, edits):
    data = bytearray(small.read_bytes())
    for position, replacement in edits:
        data[position : position + len(replacement)] = replacement
    path = small.with_name("damaged.gguf")
    path.write_bytes(data)
    try:
        checkpoint = open_checkpoint(path)
    except PumiceError as error:
        assert "\n" not in str(error)
    else:
        assert not any(callable(value) for value in checkpoint.metadata.values())
        assert sum(len(read(tensor)) for tensor in checkpoint.tensors.values()) < len(data)
