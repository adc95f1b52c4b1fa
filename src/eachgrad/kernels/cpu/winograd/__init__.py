"""Winograd's minimal filtering for the gradients of 3 x 3 convolutions (Lavin and Gray 2016).

A 4 x 4 tile of outputs and the 6 x 6 inputs that it reads are each taken to 36 points, where the
convolution is one product per point: 36 multiplications in place of 144. Summing the products
over tiles gives the weight's gradient, and summing them over channels gives the input's. A kernel
with depth, k x 3 x 3, is k flat ones.

`layout` and `launch` plan the work in Python. The other modules are compiled, and import Numba.
"""
