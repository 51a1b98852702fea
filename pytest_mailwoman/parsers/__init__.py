"""The `Parser` protocol, its implementations and the prediction cache."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # must precede any import of onnxruntime, even by user code
