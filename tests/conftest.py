"""Fixtures for all tests."""

import jax
import pytest

from checking import Backend


@pytest.fixture
def cpu():
    """The CPU back end, also on a machine with a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield Backend("cpu")


@pytest.fixture
def triton():
    """On the GPU if there is one, and otherwise in Pallas's interpreter."""
    return Backend("triton", interpret=jax.default_backend() != "gpu")


@pytest.fixture(params=["cpu", "triton"])
def backend(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
