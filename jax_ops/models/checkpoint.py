"""A model's files, in a folder or on Hugging Face, as `transformers` saves them.

They need the extra `jax_ops[models]`. Every error names the file and what is wrong with it.
"""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Source = str | os.PathLike[str]
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("F16", "BF16", "F32", "F64")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


def _find(source: Source, name: str) -> Path | None:
    if (folder := Path(source).expanduser()).is_dir():
        return folder / name if (folder / name).is_file() else None
    if not isinstance(source, str) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source):
        raise ValueError(
            f"{source} is no folder; pass a model's folder or its name on Hugging Face"
        )
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(source, name))
    except errors.EntryNotFoundError:
        if name == "config.json":  # Every model has one, so the hub's own error says more.
            raise
        return None


def file(source: Source, name: str) -> Path:
    if (path := _find(source, name)) is None:
        raise FileNotFoundError(f"{source} has no {name}")
    with path.open("rb") as opened:
        if opened.read(64).startswith(b"version https://git-lfs"):
            raise ValueError(f"{path} is a Git LFS pointer; run `git lfs pull` to fetch the file")
    return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(found, dict):
        raise ValueError(f"{path} is not a JSON object")
    return found


def read_tensors(source: Source, is_wanted: Callable[[str], bool]) -> dict[str, np.ndarray]:
    from safetensors import SafetensorError, safe_open

    tensors = {}
    for path in _tensor_files(source):
        try:
            with safe_open(path, "numpy") as saved:
                for name in filter(is_wanted, saved.keys()):
                    if (dtype := saved.get_slice(name).get_dtype()) not in _FLOATS:
                        raise ValueError(
                            f"{path} has {name} in {dtype}; pass a model in {', '.join(_FLOATS)}"
                        )
                    tensors[name] = saved.get_tensor(name)
        except SafetensorError as error:
            raise ValueError(f"{path} is not a whole safetensors file: {error}") from error
    return tensors


def _tensor_files(source: Source) -> list[Path]:
    if _find(source, _WHOLE):
        return [file(source, _WHOLE)]
    if _find(source, _INDEX):
        shards = read_json(index := file(source, _INDEX)).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(n, str) for n in shards.values()):
            raise ValueError(f"{index} has no weight_map from tensors to their files")
        return [file(source, name) for name in sorted({*shards.values()})]
    # Only a folder is searched, since asking the hub for a pickle would download it.
    pickle = next((name for name in _PICKLES if Path(source, name).expanduser().is_file()), None)
    raise FileNotFoundError(
        f"{source} has no {_WHOLE} or {_INDEX}"
        + (f", only {pickle}, a pickle that needs PyTorch" if pickle else "")
        + "; save the model as safetensors, as `save_pretrained` of transformers does"
    )
