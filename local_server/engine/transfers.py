"""Copies between the host and the device. On CUDA they are queued like kernels, so the host can go on."""

from typing import Any

import numpy as np
import torch


def pinned(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return a host tensor in memory that the device can copy from later. Other memory can make the host wait."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a host tensor to the device, without waiting for it on CUDA."""
    return pinned(tensor, device).to(device, non_blocking=device.type == "cuda")


def upload(values: Any, device: torch.device, dtype: type[np.generic] = np.int64) -> torch.Tensor:
    """Return numbers, or nested lists of them, as a tensor on the device."""
    return to_device(torch.from_numpy(np.array(values, dtype)), device)


class Download:
    """A tensor on its way to the host. Reading it waits only for the work that was queued before it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._copied = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    @property
    def has_arrived(self) -> bool:
        return self._copied is None or bool(self._copied.query())

    def read(self) -> list[Any]:
        if self._copied:
            self._copied.synchronize()
        return self._copy.tolist()
