"""Export of a trained U-Net as an ONNX graph of 2-D convolutions, with slices on the batch axis.

ONNX Runtime has optimized kernels only for 2-D convolutions, so PyTorch's export of the 3-D ones
runs several times slower. The graph is small enough to build node by node.
"""

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from prostate_cad.detection.segmentation.network import OnnxNetwork
from prostate_cad.imaging.volume import Array
from prostate_cad.training.segmentation.unet import INPUT_CHANNELS, OUTPUT_CHANNELS, UNet

_INPUT_NAME = "window"  # Stored in the ONNX models; `OnnxNetwork` binds the input by this name.
_OPSET = 17
_IR_VERSION = 8


class _GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add_node(self, operator: str, *inputs: str | Array, **attributes: Any) -> str:
        input_names = [operand if isinstance(operand, str) else self._add_constant(operand) for operand in inputs]
        output_name = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, input_names, [output_name], **attributes))
        return output_name

    def _add_constant(self, values: Array) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(values, name))
        return name

    def add_convolution(self, features: str, layer: Any) -> str:
        """Add `layer` as a 2-D convolution; a kernel of depth 3 reads three shifted input copies."""
        kernel = layer.weight.detach().numpy()
        out_channels, _, depth, height, width = kernel.shape
        if depth == 3:
            padded_features = self.add_node("Pad", features, np.array([1, 0, 0, 0] * 2))
            shifted_features = [
                self.add_node("Slice", padded_features, np.array([start]), np.array([stop]), np.array([0]))
                for start, stop in ((0, -2), (2, np.iinfo(np.int64).max))
            ]
            features = self.add_node("Concat", shifted_features[0], features, shifted_features[1], axis=1)
        kernel_2d = kernel.swapaxes(1, 2).reshape(out_channels, -1, height, width)
        # Half precision halves the file size. The cast runs once, when the graph is loaded.
        weights = self.add_node("Cast", kernel_2d.astype(np.float16), to=TensorProto.FLOAT)
        bias = layer.bias.detach().numpy()
        return self.add_node("Conv", features, weights, bias, strides=layer.stride[1:], pads=layer.padding[1:] * 2)

    def add_layers(self, features: str, layers: Any) -> str:
        for convolution, batch_norm in zip(layers[::3], layers[1::3], strict=True):
            assert isinstance(batch_norm, nn.BatchNorm3d)
            fused_convolution = fuse_conv_bn_eval(convolution, batch_norm)
            features = self.add_node("Relu", self.add_convolution(features, fused_convolution))
        return features


def to_onnx(unet: UNet) -> OnnxNetwork:
    graph = _GraphBuilder()
    features = _INPUT_NAME
    skip_tensors: list[str] = []
    for encoder in unet.encoders:
        if skip_tensors:
            features = graph.add_node("MaxPool", features, kernel_shape=(2, 2), strides=(2, 2))
        features = graph.add_layers(features, encoder)
        skip_tensors.append(features)
    for projection, decoder, skip_tensor in zip(unet.narrowers, unet.decoders, skip_tensors[-2::-1], strict=True):
        upsampled_features = graph.add_node(
            "Resize",
            graph.add_convolution(features, projection),
            "",
            np.array([1, 1, 2, 2], np.float32),
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        )
        features = graph.add_layers(graph.add_node("Add", skip_tensor, upsampled_features), decoder)
    logits = graph.add_node("DepthToSpace", graph.add_convolution(features, unet.head), blocksize=2, mode="CRD")
    input_info, output_info = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ("z", channel_count, f"{name}_y", f"{name}_x"))
        for name, channel_count in ((_INPUT_NAME, INPUT_CHANNELS), (logits, OUTPUT_CHANNELS))
    )
    model = helper.make_model(
        helper.make_graph(graph.nodes, "unet", [input_info], [output_info], graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    return OnnxNetwork(model.SerializeToString())
