"""The methods that the IR's classes only declare are those that api/methods.py attaches."""

import ast
import inspect

import pytest

from fusedsl.api.methods import FUSION_METHODS, TENSOR_METHODS
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.tensor import TensorView


@pytest.mark.parametrize(
    ("kind", "table"), [(Fusion, FUSION_METHODS), (TensorView, TENSOR_METHODS)]
)
def test_every_declared_method_is_attached(kind, table):
    [definition] = ast.parse(inspect.getsource(kind)).body
    [stubs] = [node.body for node in definition.body if isinstance(node, ast.If)]
    assert stubs
    for stub in stubs:
        assert vars(kind)[stub.name] is table[stub.name]
