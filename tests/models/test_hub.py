import pytest
from huggingface_hub import constants

from pumice.errors import PumiceError
from pumice.models.hub import choose_files, download

SHARDS = ["BF16/M-BF16-00001-of-00002.gguf", "BF16/M-BF16-00002-of-00002.gguf"]
GGUF_REPO = [
    "README.md",
    "imatrix.gguf",
    "mmproj-F16.gguf",
    "mmproj-Q8_0.gguf",
    *SHARDS,
    "M-IQ4_XS.gguf",
    "M-Q4_K_M.gguf",
    "M-UD-Q4_K_M.gguf",
    "M-UD-Q4_K_XL.gguf",
    "M.Q8_0.gguf",
]
FOLDER = ["config.json", "model-00001-of-00001.safetensors", "model.safetensors.index.json", "tokenizer.json"]


@pytest.mark.parametrize(
    ("names", "quant", "file", "chosen"),
    [
        (GGUF_REPO, "", None, ["M-Q4_K_M.gguf"]),
        (GGUF_REPO, "latest", None, ["M-Q4_K_M.gguf"]),
        (GGUF_REPO, "q8_0", None, ["M.Q8_0.gguf"]),
        (GGUF_REPO, "UD-Q4_K_M", None, ["M-UD-Q4_K_M.gguf"]),
        (GGUF_REPO, "Q4_K_XL", None, ["M-UD-Q4_K_XL.gguf"]),
        (GGUF_REPO, "BF16", None, SHARDS),
        (GGUF_REPO, "Q8_0", SHARDS[1], SHARDS),
        (["a-mmproj-Q4_K_M.gguf", "b-MXFP4.gguf"], "", None, ["b-MXFP4.gguf"]),
        ([*FOLDER, "consolidated.safetensors", "onnx/model.onnx", "pytorch_model.bin"], "Q8_0", None, FOLDER),
    ],
)
def test_chooses_files(names, quant, file, chosen):
    assert choose_files("u/r", names, quant, file) == chosen


@pytest.mark.parametrize(
    ("names", "quant", "file", "message"),
    [
        (GGUF_REPO, "F16", None, "no F16 file; it has: .*M.Q8_0.gguf"),
        (GGUF_REPO, "Q4_K", None, "no Q4_K file"),
        (GGUF_REPO, "", "other.gguf", "no GGUF file other.gguf"),
        (["mmproj-F16.gguf", "pytorch_model.bin"], "", None, "no GGUF or safetensors model"),
    ],
)
def test_says_what_the_repository_has(names, quant, file, message):
    with pytest.raises(PumiceError, match=message):
        choose_files("u/r", names, quant, file)


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """A cache that holds one split model."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    folder = tmp_path / "models--u--r" / "snapshots" / ("a" * 40)
    (folder / "BF16").mkdir(parents=True)
    (folder.parent.parent / "refs").mkdir()
    (folder.parent.parent / "refs" / "main").write_text(folder.name)
    for name in SHARDS:
        (folder / name).touch()
    return folder


def test_offline_uses_the_cache_alone(snapshot):
    assert download("u/r", offline=True).path == snapshot / SHARDS[0]
    with pytest.raises(PumiceError, match="u/other is not in the cache"):
        download("u/other", offline=True)
    with pytest.raises(PumiceError, match="USER/MODEL"):
        download("not a/model/name", offline=True)


def test_the_cache_serves_when_the_hub_cannot_be_reached(snapshot, monkeypatch):
    def unreachable(*arguments, **options):
        raise ConnectionError("no route\nto host")

    monkeypatch.setattr("huggingface_hub.model_info", unreachable)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert download("u/r:BF16").path == snapshot / SHARDS[0]
    with pytest.raises(PumiceError, match="cannot download u/other: no route to host"):
        download("u/other")


def test_a_safetensors_repository_is_quantised_on_load(smol_folder):
    found = download("HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0", offline=True)
    assert (found.path, found.quantise) == (smol_folder, "Q8_0")
    with pytest.raises(PumiceError, match="cannot quantise to IQ4_XS"):
        download("HuggingFaceTB/SmolLM2-135M-Instruct:IQ4_XS", offline=True)
