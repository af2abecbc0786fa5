"""The CUDA back end: kernels as PTX, which NVIDIA's driver compiles and launches."""
