"""The loops that Numba compiles. Only the compiler's process imports them; a worker imports just `layout`.

The loops allocate nothing and raise nothing. Their arrays are bare pointers in the machine code, so the caller
must size each array as the function's docstring says. The tests compile the same source with bounds checks.
"""
