"""What has a handle of the library, on a device. The package's other modules may ask for both."""

from typing import Any, Generic, TypeVar

_Handle = TypeVar("_Handle")


class Wrapper(Generic[_Handle]):
    def __init__(self, handle: _Handle, device: str) -> None:
        self._handle = handle
        self._device = device


def handle_of(wrapper: Wrapper[_Handle]) -> _Handle:
    return wrapper._handle


def device_of(wrapper: Wrapper[Any]) -> str:
    return wrapper._device
