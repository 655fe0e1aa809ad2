"""Getting state through fairseq's checkpoints unchanged.

fairseq widens half-precision tensors when it saves, and NCCL cannot broadcast int16, so both go as bytes.
"""

from typing import Any

import torch
from torch import Tensor

_PACKED = {str(dtype): dtype for dtype in (torch.bfloat16, torch.float16, torch.int16)}


def pack(value: Any) -> Any:
    if isinstance(value, Tensor) and str(value.dtype) in _PACKED:
        data = value.reshape(-1).view(torch.uint8)
        return {"packed_bytes": data, "dtype": str(value.dtype), "shape": tuple(value.shape)}
    if isinstance(value, list):
        return [pack(item) for item in value]
    return {key: pack(item) for key, item in value.items()} if isinstance(value, dict) else value


def unpack(value: Any) -> Any:
    if isinstance(value, list):
        return [unpack(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "packed_bytes" in value:
        return value["packed_bytes"].view(_PACKED[value["dtype"]]).view(value["shape"])
    return {key: unpack(item) for key, item in value.items()}
