"""Lets torch.distributed take the device's tensors, by handing the group's CPU back end, such as gloo, host copies."""

import atexit
import functools
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .._compat import collectives, tree_leaves, tree_map_only, work_of, wrap_backend_lookup

_library: torch.library.Library | None = None
# The threads whose work has ended. One that is still waiting must not hold up the exit, so all are daemons.
_finishing: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@atexit.register
def _join_finishing() -> None:
    """A daemon that is inside PyTorch when Python shuts down aborts the process."""
    for thread in list(_finishing):
        thread.join()


def _when_done(work: Any, then: Callable[[], Any]) -> Any:
    """A work that ends once `then` has run after `work`, with its result or with the error of either."""

    ended: torch.futures.Future[Any]
    try:
        ended = work.get_future()
    except RuntimeError:  # gloo gives none for recv or reduce_scatter_tensor
        ended = torch.futures.Future()

        def wait() -> None:
            try:
                end = functools.partial(ended.set_result, work.wait())
            except Exception as error:
                end = functools.partial(ended.set_exception, error)
            _finishing.add(threading.current_thread())
            end()

        threading.Thread(target=wait, daemon=True).start()

    def finish(future: torch.futures.Future[Any]) -> Any:
        future.value()  # raises the work's error
        return then()

    return work_of(ended.then(finish))


def _run_on_host(name: str, written: Any, *others: Any, **settings: Any) -> Any:
    if name == "recv_any_source_":
        raise NotImplementedError("recv: got no src for a tensor on the weft device, expected the rank that sends it")
    on_host = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), (written, *others))
    result = getattr(torch.ops.c10d, name)(*on_host, **settings)
    if not name.endswith("_"):  # send and barrier write nothing
        return result
    # The callback must not hold the group: if gloo's thread dropped the last reference, it would join itself.
    landed = tree_leaves(on_host[0])

    @torch.inference_mode()  # which may write any tensor, whatever the mode that it was made in
    def write_back() -> list[torch.Tensor]:
        for tensor, received in zip(tree_leaves(written), landed, strict=True):
            tensor.data.copy_(received)
        return tree_leaves(written)

    has_tensors = isinstance(result, tuple)
    work = _when_done(dist.Work.unbox(result[1] if has_tensors else result), write_back)
    return (written, work) if has_tensors else work


def _with_cpu_backend(get_backend: Callable[..., Any]) -> Callable[..., Any]:
    """`batch_isend_irecv` and others ask a group for the back end that will serve a tensor."""

    def _get_backend(group: Any, device: torch.device) -> Any:
        return get_backend(group, torch.device("cpu") if torch.device(device).type == "weft" else device)

    return _get_backend


def register() -> None:
    """Takes the place of PyTorch's kernels, which look for a back end that was made for the device."""
    global _library
    if _library is not None or not dist.is_available():
        return
    _library = torch.library.Library("c10d", "IMPL")
    wrap_backend_lookup(_with_cpu_backend)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in collectives():
            _library.impl(name, functools.partial(_run_on_host, name), "PrivateUse1", allow_override=True)
