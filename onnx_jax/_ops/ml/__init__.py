"""The classical machine-learning operators of the domain ai.onnx.ml."""
