"""What makes a step fast on CUDA: kernels in Triton, fused layers and CUDA graphs. Each is optional."""
