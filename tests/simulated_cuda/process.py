"""Installing the device, in this process or in a new one."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch.utils import backend_registration

from tests.simulated_cuda import autocast, disguise, kernels

_libraries = []  # torch removes a library's kernels when the library is collected.


def why_unsupported():
    """The reason that this torch cannot simulate a device, or None."""
    needed = {
        "_setup_privateuseone_for_python_backend": backend_registration,
        "_acc": torch._C,
        "_construct_storage_from_data_pointer": torch._C,
    }
    missing = [name for name, module in needed.items() if not hasattr(module, name)]
    if missing:
        return (
            f"The simulated CUDA device needs private APIs that torch {torch.__version__} lacks: "
            f"{', '.join(missing)}."
        )
    return None


def skip_if_unsupported():
    if reason := why_unsupported():
        pytest.skip(reason)


def install():
    """Make `cuda` mean the simulated device, in this thread and for the rest of the process."""
    disguise.register_backend()
    _libraries.extend([*kernels.register(), *autocast.register()])
    disguise.pose_as_cuda()


def simulate(function, *arguments):
    """Call `function` in a new process that has the device, the narrowed models and this folder.

    Returns its result, which must hold no tensor on the device, or raises its exception. Skips the
    test where torch cannot simulate a device.
    """
    from tests.several_processes import FORK_SERVER

    skip_if_unsupported()
    with ProcessPoolExecutor(1, FORK_SERVER) as pool:
        return pool.submit(_call, dict(os.environ), function, arguments).result()


def _call(environment, function, arguments):
    from tests.small_models import narrow_models

    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, as in a user's run
    narrow_models(pytest.MonkeyPatch())
    install()
    return function(*arguments)
