"""Presents a Hugging Face folder as a GGUF checkpoint. Tensors are converted as they are read, a slice at a time."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors import SafetensorError, safe_open

from pumice.errors import PumiceError
from pumice.kernels.kernel import ceil_div
from pumice.kernels.quantising import gets_more_bits, quantise
from pumice.models.checkpoint import Checkpoint, StoredTensor
from pumice.models.files import check_model_file, read_file_into, read_json, split_into_runs
from pumice.models.hf_config import Family, family_of, hyperparameters, text_config
from pumice.models.hf_experts import with_usual_experts
from pumice.models.hf_rope import rope_settings, rope_tensors
from pumice.models.hf_vocabulary import text_metadata

QUANTISE_TYPES = ("F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K", "Q4_1", "Q4_0")

_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)")
_MIXTRAL_EXPERTS = re.compile(r"model\.(layers\.\d+)\.block_sparse_moe\.experts")  # the name map lacks this spelling
_NOT_TEXT = re.compile(r"(model\.)?(visual|(vision|audio)_tower|multi_modal_projector|embed_(vision|audio)|mtp)\.")
_SUFFIXES = (".weight", ".bias", ".scale")
_SHORTER_BLOCKS = {Type.Q4_K: Type.Q5_0, Type.Q6_K: Type.Q8_0}  # for rows that are not whole blocks of 256
_SLICE_VALUES = 1 << 18  # converted at a time: small enough to stay in cache


def quantise_type(name: str | None) -> Type | None:
    if name and name.upper() not in QUANTISE_TYPES:
        raise PumiceError(f"cannot quantise to {name} on load; use one of {', '.join(QUANTISE_TYPES)}, or a GGUF file")
    return Type[name.upper().removesuffix("_M")] if name else None


def open_folder(folder: Path, quantise: str | None) -> Checkpoint:
    try:
        return _open(folder, quantise_type(quantise))
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise PumiceError(f"{folder}: its JSON files are not as transformers writes them ({error!r:.100})") from None


def _open(folder: Path, target: Type | None) -> Checkpoint:
    config = text_config(read_json(folder / "config.json"))
    family = family_of(config)
    config = {**family.defaults, **config}
    sizes = hyperparameters(family, config)
    name = _model_name(folder)
    metadata = {"general.architecture": family.architecture, "general.name": name}
    metadata |= {f"{family.architecture}.{key}": value for key, value in sizes.items()}
    metadata |= text_metadata(folder, config, sizes["vocab_size"])
    usual = [
        each for tensor in _stored_tensors(folder) for each in with_usual_experts(tensor, family.transposes_experts)
    ]
    if config.get("num_nextn_predict_layers"):  # those follow the others, and only guess at later tokens
        usual = [each for each in usual if not each.name.startswith(f"model.layers.{sizes['block_count']}.")]
    stored = _in_gguf_names(usual, family, sizes["block_count"])
    tensors = {tensor.name: _converted(tensor, family, sizes, target) for tensor in family.rearrange(stored, sizes)}
    for key, factors in rope_tensors(rope_settings(config), sizes["rope.dimension_count"]).items():
        tensors[key] = StoredTensor(key, factors.shape, Type.F32, partial(_read_memory, factors.tobytes()))
    if "output.weight" not in tensors and not config.get("tie_word_embeddings", False):
        raise PumiceError(f"{folder} has no lm_head.weight, and config.json does not tie it to the embeddings")
    return Checkpoint(name, metadata, tensors)


def _model_name(folder: Path) -> str:
    """A folder in the Hugging Face cache is named by its commit: models--USER--REPO/snapshots/COMMIT."""
    folder = folder.resolve()
    cached = folder.parent.parent.name
    return cached.removeprefix("models--").replace("--", "/", 1) if cached.startswith("models--") else folder.name


def _stored_tensors(folder: Path) -> Iterator[StoredTensor]:
    index = read_json(folder / "model.safetensors.index.json", optional=True)
    for file_name in sorted(set(index["weight_map"].values())) if index else ["model.safetensors"]:
        path = folder / Path(file_name).name
        check_model_file(path)
        try:
            safe_open(path, "numpy")  # checks the header against the file, but does not tell the offsets
        except SafetensorError as error:
            raise PumiceError(f"{path} is truncated or damaged: {error}") from None
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start = file.tell()
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if name.endswith(".inv_freq"):  # old checkpoints saved this table, which follows from the config
                continue
            if _NOT_TEXT.match(name):
                continue
            if entry["dtype"] not in ("F32", "F16", "BF16"):
                raise PumiceError(f"{path}: tensor {name!r} has the type {entry['dtype']}, which is not supported")
            read = partial(read_file_into, path, data_start + entry["data_offsets"][0])
            name = name.replace("language_model.", "").replace(".layer_scalar", ".layer_scalar.weight")
            name = name.replace(".dt_bias", ".dt_proj.bias").replace("correction_bias", "correction.bias")
            yield StoredTensor(name, tuple(entry["shape"]), Type[entry["dtype"]], read)


def _in_gguf_names(stored: list[StoredTensor], family: Family, layers: int) -> Iterator[StoredTensor]:
    """Renames the tensors, and stacks each layer's experts into one."""
    if layers > len(stored):
        raise PumiceError(f"config.json names {layers} layers, but there are only {len(stored)} tensors")
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family.architecture)
    names = gguf.get_tensor_name_map(architecture, layers)
    experts: defaultdict[str, dict[int, StoredTensor]] = defaultdict(dict)
    for tensor in stored:
        name = names.get_name(_MIXTRAL_EXPERTS.sub(r"\1.feed_forward.experts", _EXPERT.sub("", tensor.name)), _SUFFIXES)
        if name is None:
            raise PumiceError(f"the tensor {tensor.name!r} is not part of a {family.architecture} model")
        if expert := _EXPERT.search(tensor.name):
            experts[name][int(expert[1])] = tensor
        else:
            yield replace(tensor, name=name)
    for name, by_number in experts.items():
        parts = [by_number[number] for number in range(len(by_number))]
        if len({(part.shape, part.type) for part in parts}) > 1:
            raise PumiceError(f"the experts of {name} differ in shape or type")
        yield StoredTensor(name, (len(parts), *parts[0].shape), parts[0].type, partial(_read_stack, parts))


def _read_memory(data: bytes, view: memoryview, offset: int) -> None:
    view.cast("B")[:] = data[offset : offset + view.nbytes]


def _read_stack(parts: list[StoredTensor], view: memoryview, offset: int) -> None:
    for number, within, target in split_into_runs(view, offset, parts[0].size):
        parts[number].read_into(target, within)


def _converted(source: StoredTensor, family: Family, sizes: dict[str, Any], target: Type | None) -> StoredTensor:
    kind = _type_for(source, target, sizes["block_count"])
    is_interleaved = family.interleaves_qk and re.search(r"\.attn_[qk]\.", source.name) is not None
    offset = family.norm_offset if re.search(r"(?<!ssm_)norm\.weight$", source.name) else 0.0
    if kind == source.type and not is_interleaved and not offset:
        return source
    head_size = sizes["attention.key_length"] if is_interleaved else 0
    if head_size and source.shape[0] % head_size:
        raise PumiceError(f"{source.name} has the shape {source.shape}, which is not whole heads of {head_size}")
    return StoredTensor(source.name, source.shape, kind, _Conversion(source, kind, head_size, offset).read_into)


def _type_for(source: StoredTensor, target: Type | None, layers: int) -> Type:
    if len(source.shape) == 1 or re.search(r"ffn_gate_inp|ssm_conv1d|\.bias$", source.name):
        return Type.F32
    if target == Type.Q4_K and _is_sensitive(source.name, layers):
        target = Type.Q6_K
    if target in _SHORTER_BLOCKS and source.shape[-1] % gguf.QK_K:
        target = _SHORTER_BLOCKS[target]
    if target is None or source.shape[-1] % gguf.GGML_QUANT_SIZES[target][0]:
        return source.type
    # The head suffers most from few bits, and the embeddings often are the head.
    is_coarse = gguf.GGML_QUANT_SIZES[target][0] > 1
    return Type.Q8_0 if is_coarse and source.name in ("output.weight", "token_embd.weight") else target


def _is_sensitive(name: str, layers: int) -> bool:
    match = re.match(r"blk\.(\d+)\.(attn_v|ffn_down)", name)
    return match is not None and gets_more_bits(int(match[1]), layers)


@dataclass(frozen=True)
class _Conversion:
    source: StoredTensor
    target: Type
    head_size: int  # 0, or the number of rows whose two halves are interleaved
    offset: float  # added to every value

    def read_into(self, view: memoryview, offset: int) -> None:
        out = np.frombuffer(view, np.uint8)
        # A bias is a matrix of one column here, so that its values move with their rows.
        columns = self.source.shape[-1] if len(self.source.shape) > 1 else 1
        group = max(self.head_size, 1) * columns
        per_slice = max(1, _SLICE_VALUES // group) * group
        per_block, block_bytes = gguf.GGML_QUANT_SIZES[self.target]
        while len(out):
            groups_before, skip = divmod(offset, group // per_block * block_bytes)
            wanted = ceil_div(skip + len(out), group // per_block * block_bytes) * group
            count = min(per_slice, wanted, math.prod(self.source.shape) - groups_before * group)
            if count <= 0:
                raise ValueError(f"read past the end of {self.source.name}")
            data = self._convert(groups_before * group, count, columns)[skip : skip + len(out)]
            out[: len(data)] = data
            out, offset = out[len(data) :], offset + len(data)

    def _convert(self, first: int, count: int, columns: int) -> np.ndarray:
        value_bytes = gguf.GGML_QUANT_SIZES[self.source.type][1]
        rows = np.empty((count // columns, columns * value_bytes), np.uint8)
        self.source.read_into(rows.data, first * value_bytes)
        if self.head_size:
            rows = rows.reshape(-1, 2, self.head_size // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
        if self.target != self.source.type or self.offset:
            rows = quantise(gguf.quants.dequantize(rows, self.source.type) + self.offset, self.target)
        return rows.reshape(-1).view(np.uint8)
