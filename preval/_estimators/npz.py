"""Write a model's state to one ``.npz`` file, and read it, without running any code in it.

The member ``model`` is JSON. It names the other members, which are the arrays. A value that JSON
lacks is written as ``{tag: content}``.
"""

import datetime
import io
import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import numpy as np

from preval._estimators.storage import NewerFormatError, check_format
from preval._utils.types import Host

# Each tag's type, text encoder and text decoder. A subclass must precede its base class.
_TEXT_CODECS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "decimal": (Decimal, str, Decimal),
    "uuid": (uuid.UUID, str, uuid.UUID),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
}
_CONTAINER_DECODERS: dict[str, Callable[[list[Any]], Any]] = {
    "objects": lambda items: np.fromiter(items, object, len(items)),
    "strings": lambda items: np.array(items, "T"),
    "tuple": tuple,
    "dict": dict,
    "timedelta": lambda parts: datetime.timedelta(*parts),
}


def write_state(path: str | os.PathLike[str] | IO[bytes], state: dict[str, Any]) -> None:
    """Replace the file atomically, so that a failure leaves the existing one intact."""
    arrays: list[Host] = []
    text = json.dumps({name: _encode_value(value, arrays) for name, value in state.items()})
    # Hashed features leave most coefficients 0. Dense arrays compress slowly and poorly.
    is_sparse = 2 * sum(map(np.count_nonzero, arrays)) < sum(array.size for array in arrays)
    write = np.savez_compressed if is_sparse else np.savez
    header = np.frombuffer(text.encode(), np.uint8)
    if not isinstance(path, str | os.PathLike):
        write(buffer := io.BytesIO(), *arrays, model=header)  # the file may not be seekable
        path.write(buffer.getvalue())
        return
    target_path = Path(path).resolve()
    temporary_path = target_path.with_name(f".{uuid.uuid4().hex}.npz")
    try:
        with temporary_path.open("xb") as file:
            with suppress(FileNotFoundError):  # preserve the existing file's permissions
                shutil.copymode(target_path, temporary_path)
            write(file, *arrays, model=header)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_state(
    path: str | os.PathLike[str] | IO[bytes], build: Callable[[dict[str, Any]], Any]
) -> Any:
    """Return ``build(state)``. An error in reading or in ``build`` is reported as file damage."""
    file: IO[bytes]
    if isinstance(path, str | os.PathLike):
        file, description = open(path, "rb"), repr(os.fspath(path))  # noqa: SIM115
    else:
        file, description = io.BytesIO(path.read()), "The file"
    with file:
        try:
            if corrupt_member := zipfile.ZipFile(file).testzip():
                raise ValueError(f"{corrupt_member} fails its checksum")
            file.seek(0)
            arrays = np.load(file, allow_pickle=False)
            encoded = json.loads(arrays["model"].tobytes())
            check_format(encoded["format"])  # a newer format may have other tags
            return build({name: _decode_value(value, arrays) for name, value in encoded.items()})
        except NewerFormatError:
            raise
        except Exception as error:
            raise ValueError(
                f"{description} is damaged, or is not a model that save() wrote: {error!r}"
            ) from error


def _encode_value(value: Any, arrays: list[Host]) -> Any:
    def encode_items(items: Any) -> list[Any]:
        return [_encode_value(item, arrays) for item in items]

    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "OT":  # NumPy would pickle these
        return {"objects" if value.dtype.kind == "O" else "strings": encode_items(value.tolist())}
    if isinstance(value, np.ndarray | np.generic):
        arrays.append(np.asarray(value))
        return {"array": f"arr_{len(arrays) - 1}"}
    if isinstance(value, list):
        return encode_items(value)
    if isinstance(value, tuple):
        return {"tuple": encode_items(value)}
    if isinstance(value, Mapping):
        return {"dict": [encode_items(pair) for pair in value.items()]}
    if isinstance(value, datetime.timedelta):
        return {"timedelta": [value.days, value.seconds, value.microseconds]}
    for tag, (value_type, to_text, _) in _TEXT_CODECS.items():
        if isinstance(value, value_type):
            return {tag: to_text(value)}
    raise TypeError(
        f"The model holds {value!r}, of type {type(value).__name__}, which cannot be saved without "
        "pickle. Fit on labels that are text, numbers or dates, such as y.astype(str)."
    )


def _decode_value(encoded: Any, arrays: Mapping[str, Host]) -> Any:
    if isinstance(encoded, list):
        return [_decode_value(item, arrays) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((tag, content),) = encoded.items()
    if tag == "array":
        return arrays[content][()]
    if tag in _TEXT_CODECS:
        return _TEXT_CODECS[tag][2](content)
    return _CONTAINER_DECODERS[tag](_decode_value(content, arrays))
