"""Turns a call into a module with its kernel: once, and for a whole program in parallel.

    modules      lowers one request
    remembered   keeps the modules in this process, and in JAX's persistent cache
    ahead        at a program's first convolution, starts on all the others
    workers      lowers them in other processes, since that is Python's work
    precompile   compiles their kernels in threads, since XLA would take them one by one

Only the first is needed for the result. Whatever fails in the others costs only time.
"""
