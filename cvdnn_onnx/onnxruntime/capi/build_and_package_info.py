"""Programs look here for `cuda_version`, which a build for the CPU does not have."""

from cvdnn_onnx.onnxruntime.environment import API_VERSION

package_name = "onnxruntime"
__version__ = API_VERSION
