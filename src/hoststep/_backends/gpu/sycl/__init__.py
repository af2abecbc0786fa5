"""The SYCL back end: kernels as SPIR-V, launched by dpctl. For Intel XPU."""
