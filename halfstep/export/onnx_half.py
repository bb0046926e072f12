"""Turning an fp32 ONNX graph into a mixed-precision one, as autocast does to a model."""

from collections import Counter

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
# These stay in fp16 between products. The rest is fp32, and so is all that decodes boxes.
_FOLLOWERS = {"Add", "Concat", "HardSwish", "LeakyRelu", "MaxPool", "Relu"}
_FP16_MAX = float(np.finfo(np.float16).max)


def halve(graph: onnx.GraphProto, *, computes_in_half: bool) -> None:
    """Store the products' weights in fp16. The inputs and outputs stay as they are."""
    weights = _weights_of_products(graph)
    for tensor in graph.initializer:
        if tensor.name in weights:
            values = numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(values, _half(tensor.name)))

    nodes: list[onnx.NodeProto] = []
    only_half, has_half = set(weights), set(weights)

    def in_fp32(name: str) -> None:
        if name in only_half:
            only_half.remove(name)
            nodes.append(helper.make_node("Cast", [_half(name)], [name], to=TensorProto.FLOAT))

    def in_fp16(name: str) -> str:
        if name not in has_half:
            has_half.add(name)
            nodes.append(helper.make_node("Cast", [name], [_half(name)], to=TensorProto.FLOAT16))
        return _half(name)

    computed: set[str] = set()  # by nodes that run in fp16
    for node in graph.node:
        is_product = node.op_type in _PRODUCTS and node.input[1] in weights
        follows = node.op_type in _FOLLOWERS and computed.issuperset(node.input)
        if computes_in_half and (is_product or follows) and len(node.output) == 1:
            for each in (computed, only_half, has_half):
                each.add(node.output[0])
            node.input[:] = [name and in_fp16(name) for name in node.input]
            node.output[0] = _half(node.output[0])
        else:
            for name in _reads(node):
                in_fp32(name)
        nodes.append(node)
    for output in graph.output:
        in_fp32(output.name)
    converted = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(converted.node)


def _weights_of_products(graph: onnx.GraphProto) -> set[str]:
    """The weights that fit fp16, and that nothing else reads."""
    uses = Counter(name for node in graph.node for name in _reads(node))
    uses.subtract(
        name for node in graph.node if node.op_type in _PRODUCTS for name in node.input[1:]
    )
    return {
        tensor.name
        for tensor in graph.initializer
        if uses.get(tensor.name) == 0
        and tensor.data_type == TensorProto.FLOAT
        and np.abs(numpy_helper.to_array(tensor)).max() <= _FP16_MAX
    }


def _reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and those of the branches within it."""
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return [*node.input, *(name for each in inner for name in _reads(each))]


def _half(name: str) -> str:
    return f"{name}/fp16"
