"""Tensors as the library takes them: contiguous, apart from each other, and of a type that it knows.

A CUDA tensor is copied on the current stream, for which the library waits before it touches a buffer.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import allhands

_KNOWN = {
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
}
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def _is_direct(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds exactly its values, in order."""
    return type(tensor) is Tensor and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def overlap(one: Tensor, other: Tensor) -> bool:
    distance: int = other.data_ptr() - one.data_ptr()
    return bool(-other.nbytes < distance < one.nbytes)


@contextlib.contextmanager
def _on_own_stream(tensor: Tensor) -> Iterator[None]:
    """Keeps work on a CUDA tensor from queueing behind the application's, and waits for it."""
    if not tensor.is_cuda:
        yield
        return
    stream = torch.cuda.Stream(tensor.device, priority=-1)
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()


class Staging:
    """The buffers of one call. A tensor is used as it is where possible, and otherwise through a copy."""

    def __init__(self, *, reduces: bool) -> None:
        self._reduces = reduces
        # Each output that has a copy, with that copy.
        self._copies: list[tuple[Tensor, Tensor]] = []

    def input(self, tensor: Tensor) -> Tensor:
        tensor, dtype = self._typed(tensor)
        if dtype is tensor.dtype and _is_direct(tensor):
            return tensor
        return torch.empty(tensor.shape, dtype=dtype, device=tensor.device).copy_(tensor)

    def output(self, tensor: Tensor, beside: Tensor | None = None) -> Tensor:
        """A buffer for `tensor` that does not overlap the buffer `beside`."""
        tensor, dtype = self._typed(tensor)
        if dtype is tensor.dtype and _is_direct(tensor) and (beside is None or not overlap(tensor, beside)):
            return tensor
        buffer = torch.empty(tensor.shape, dtype=dtype, device=tensor.device)
        self._copies.append((tensor, buffer))
        return buffer

    def in_place(self, tensor: Tensor) -> Tensor:
        buffer = self.output(tensor)
        if self._copies and self._copies[-1][1] is buffer:
            buffer.copy_(self._copies[-1][0])
        return buffer

    def inputs(self, tensors: Sequence[Tensor]) -> Tensor:
        """One buffer with the tensors in a row."""
        buffer, pairs = self._row(tensors)
        for tensor, block in pairs:
            block.copy_(tensor)
        return buffer

    def outputs(self, tensors: Sequence[Tensor]) -> Tensor:
        """One buffer for the tensors in a row."""
        buffer, pairs = self._row(tensors)
        self._copies += pairs
        return buffer

    def copy_out(self) -> None:
        """Copies the results to their tensors, once. They are then in place for every thread and CUDA stream."""
        if self._copies:
            # Modes are per thread, and only this one may write to any tensor.
            with torch.inference_mode(), _on_own_stream(self._copies[0][0]):
                for tensor, buffer in self._copies:
                    tensor.copy_(buffer)
            self._copies.clear()

    def _row(self, tensors: Sequence[Tensor]) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """A new buffer, and each tensor with its block of that."""
        counts = [tensor.numel() for tensor in tensors]
        buffer = torch.empty(sum(counts), dtype=self._typed(tensors[0])[1], device=tensors[0].device)
        blocks = zip(tensors, buffer.split(counts), strict=True)
        return buffer, [(self._typed(tensor)[0], block.view(tensor.shape)) for tensor, block in blocks]

    def _typed(self, tensor: Tensor) -> tuple[Tensor, torch.dtype]:
        """A view of the tensor without autograd, and the type of its buffer."""
        if tensor.layout is not torch.strided:
            raise allhands.InvalidArgument(f"a tensor has the layout {tensor.layout}; only all_reduce takes COO")
        if tensor.requires_grad or type(tensor) is not Tensor:
            tensor = tensor.detach()
        dtype = tensor.dtype
        if dtype in _KNOWN:
            return tensor, dtype
        if tensor.is_quantized:
            raise allhands.InvalidArgument(f"a tensor is quantized to {dtype}; pass its int_repr()")
        if self._reduces:
            return tensor, torch.complex64 if dtype.is_complex else torch.float32
        return tensor.view(_INTEGER_OF_SIZE[dtype.itemsize]), _INTEGER_OF_SIZE[dtype.itemsize]
