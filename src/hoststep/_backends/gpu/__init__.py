"""What the GPU back ends share: the kernels' code, the table of rows, and the self-check.

Each back end adds a dialect (`entry.Entry`) and a runtime (`device.Runtime`).
"""
