"""Converting a graph's matrix products with weights to int8."""

import logging
import tempfile
from pathlib import Path

import onnx
import onnxruntime
from onnx import numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic


def _load_with_folded_constants(path: Path) -> onnx.ModelProto:
    """A weight that the graph slices or transposes first would not count as a weight."""
    with tempfile.TemporaryDirectory(prefix="cm2ray-") as directory:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = f"{directory}/graph.onnx"
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "graph.data"
        )
        onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return onnx.load(options.optimized_model_filepath)


def _fold_gemm_factors(graph: onnx.GraphProto) -> None:
    """The quantizer skips a ``Gemm`` that scales its product or its bias."""
    weights = {tensor.name: tensor for tensor in graph.initializer}
    input_indices = {"alpha": 1, "beta": 2}
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type != "Gemm" or attribute.name not in input_indices or attribute.f == 1:
                continue
            index = input_indices[attribute.name]
            if index < len(node.input) and node.input[index] in weights:
                scaled = numpy_helper.to_array(weights[node.input[index]]) * attribute.f
                node.input[index] = f"{node.output[0]}_{attribute.name}"
                graph.initializer.append(numpy_helper.from_array(scaled, node.input[index]))
                attribute.f = 1


def quantize_graph(source: Path, target: Path) -> None:
    """Weights of 7 bits cannot overflow, so CPUs without int8 instructions get the same sums."""
    model = _load_with_folded_constants(source)
    _fold_gemm_factors(model.graph)
    # The quantizer transposes some weights, and would contradict their recorded shapes.
    del model.graph.value_info[:]
    # It also advises on the root logger to optimize the graph, which is done.
    logging.disable(logging.WARNING)
    try:
        quantize_dynamic(
            model, target, ["MatMul"], True, reduce_range=True, weight_type=QuantType.QInt8
        )
    finally:
        logging.disable(logging.NOTSET)
