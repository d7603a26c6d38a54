"""The layers behind cvdnn_onnx, and their fast paths. Nothing here is public, or knows of ONNX files."""
