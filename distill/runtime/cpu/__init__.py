"""Holds the fast paths of a CPU: the compiled C++ kernels, oneDNN's, and training in bf16 or int16.

Stock `F.linear` repacks its weight whenever it gets more than one row, which makes a verification cost several plain
steps. The kernels pack the weights once, for the target, the draft and the baseline alike. oneDNN's packed product does
not reach the memory bandwidth with a few rows, and `torch.compile` would wait for each new shape.
"""
