"""SGLang imports torchvision. PyPI's is built for CUDA, and finds no operators beside a torch for CPUs."""

import importlib.metadata
import importlib.util

import torch

if importlib.util.find_spec("torchvision") and "+cpu" in torch.__version__:
    for name in () if "+cpu" in importlib.metadata.version("torchvision") else ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
