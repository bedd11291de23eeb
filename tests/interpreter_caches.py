"""Caches for Triton's interpreter, which spends much of its time rebuilding equal type objects."""

import dataclasses

import triton.language as tl
from triton.runtime import interpreter


def install_caches(monkeypatch):
    block_types, tensor_types, numpy_dtypes = {}, {}, {}
    init_block_type, init_tensor = tl.block_type.__init__, tl.tensor.__init__
    get_numpy_dtype = interpreter._get_np_dtype

    def init_cached_block_type(self, element_type, shape):
        key = element_type.name, *map(int, shape)
        if key not in block_types:
            init_block_type(self, element_type, shape)
            block_types[key] = vars(self).copy()
        vars(self).update(block_types[key])

    def init_cached_tensor(self, handle, type):
        if type.name not in tensor_types:
            init_tensor(self, handle, type)
            tensor_types[type.name] = vars(self) | {"handle": None}
        vars(self).update(tensor_types[type.name], handle=handle)

    def get_cached_numpy_dtype(dtype):
        if dtype.name not in numpy_dtypes:
            numpy_dtypes[dtype.name] = get_numpy_dtype(dtype)
        return numpy_dtypes[dtype.name]

    monkeypatch.setattr(tl.block_type, "__init__", init_cached_block_type)
    monkeypatch.setattr(tl.tensor, "__init__", init_cached_tensor)
    monkeypatch.setattr(interpreter, "_get_np_dtype", get_cached_numpy_dtype)
    # The interpreter computes the overflow conditions, but never asserts them.
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    monkeypatch.setattr(builder, "options", options)
