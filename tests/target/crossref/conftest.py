import itertools

import pytest
import torch

_namespaces = (f"crossref_test_{number}" for number in itertools.count())


@pytest.fixture
def define():
    """Defines an op with `torch.library.Library`, which unlike `custom_op` lets a kernel do anything."""
    library = torch.library.Library(next(_namespaces), "FRAGMENT")

    def define(real, fake, schema="(Tensor x) -> Tensor", name="op"):
        library.define(name + schema)
        library.impl(name, real, "CPU")
        if fake:
            torch.library.register_fake(f"{library.ns}::{name}", fake, lib=library)
        return getattr(getattr(torch.ops, library.ns), name).default

    yield define
    torch.compiler.reset()
    library._destroy()


@pytest.fixture
def namespace():
    yield next(_namespaces)
    torch.compiler.reset()


@pytest.fixture
def plant(monkeypatch):
    """Replaces the meta kernel of a built-in op."""
    planted = []

    def plant(op, meta):
        monkeypatch.setitem(op.py_kernels, torch._C.DispatchKey.Meta, meta)
        op._dispatch_cache.clear()
        planted.append(op)

    yield plant
    monkeypatch.undo()
    for op in planted:
        op._dispatch_cache.clear()
    torch._subclasses.FakeTensorMode.cache_clear()
    torch.compiler.reset()
