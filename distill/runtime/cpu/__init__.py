"""Holds the fast paths of a CPU: the compiled C++ kernels, oneDNN's, and training in bf16 or int16."""
