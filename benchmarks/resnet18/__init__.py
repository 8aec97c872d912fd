"""`python -m benchmarks.resnet18`: a pretrained network on the kernels."""
