"""Lets Inductor's CPU code reach torch's own tree manager, with mocks for what that does on a GPU.

Each function warms up once, is recorded for each set of addresses of its static inputs, and is replayed after that.
"""

import contextlib
from unittest import mock

import pytest
import torch
from torch._inductor import cudagraph_trees as trees
from torch._inductor.output_code import CompiledFxGraph

HOST = {"scale": 1.0}
"""Host state that kernels read. A mock graph keeps the values that it had when it was recorded."""


class Node(trees.CUDAGraphNode):
    def __init__(self, function):
        self.wrapped_function, self.host = function, dict(HOST)

    def path_live_weakrefs(self):
        return []


def _run(manager, inputs, function_id):
    function = manager.ids_to_funcs[function_id]
    if function_id not in manager.warmed_up_functions:
        manager.warmed_up_functions.add(function_id)
        stage, node = "WARMUP", Node(function)
    else:
        # What a forward saves for its backward would lie in the pool, always at the same address.
        static = () if manager.mode.name == "BACKWARD" else function.static_input_idxs
        addresses = [inputs[index].data_ptr() for index in static]
        known = manager.recorded.setdefault(function_id, {})
        stage = "EXECUTION" if tuple(addresses) in known else "RECORDING"
        node = known.setdefault(tuple(addresses), Node(function))
    manager.current_node, manager.path_state = node, trees.ExecutionState[stage]
    manager.log.append(f"{manager.mode.name} {stage}".lower())
    with mock.patch.dict(HOST, node.host):
        return function.model(inputs)


@pytest.fixture
def managers(monkeypatch):
    """Sends what Inductor compiles under `reduce-overhead` to a manager. Gives the managers, each with a `log`."""
    made, post_compile = [], CompiledFxGraph.post_compile

    def start(manager, device_index, **_):
        vars(manager).update(ids_to_funcs={}, ids_to_stack_traces={}, id_to_mode={}, id_to_compile_id={}, roots={})
        vars(manager).update(warmed_up_functions=set(), recorded={}, log=[], func_counter=iter(range(99)), mode=None)
        vars(manager).update(graph=object(), device_index=device_index, running_forwards_with_pending_backwards=False)
        manager.current_node = None
        made.append(manager)

    def on_device_zero(code, *args):
        code.device_idxs.add(0)
        return post_compile(code, *args)

    monkeypatch.setattr(trees.CUDAGraphTreeManager, "__init__", start)
    monkeypatch.setattr(trees.CUDAGraphTreeManager, "_run", _run)
    monkeypatch.setattr(CompiledFxGraph, "post_compile", on_device_zero)
    monkeypatch.setattr(
        "torch._inductor.cudagraph_utils.check_multiple_devices_or_any_cpu_nodes", lambda *_, **__: None
    )
    monkeypatch.setattr(trees, "dynamo_timed_cudagraph", lambda *_: contextlib.nullcontext())
    if backends := getattr(trees, "tree_backend", None):  # Newer releases ask which accelerator there is.
        monkeypatch.setattr(backends, "is_graph_tree_backend_available", lambda: True)
        monkeypatch.setattr(backends, "get_device_type", lambda: "cuda")
    monkeypatch.setattr("torch._inductor.output_code._get_runtime_cudagraph_fail_reason", lambda _: None, raising=False)
    monkeypatch.setattr(CompiledFxGraph, "device_index", lambda _: 0, raising=False)
    with torch._inductor.config.patch(graph_partition=False):
        yield made
    trees.get_obj(trees.local, "tree_manager_containers").clear()
