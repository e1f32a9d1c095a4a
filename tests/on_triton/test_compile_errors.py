"""Errors of Triton's real compiler, which builds for an imagined GPU, as they come in process and from a worker."""

import importlib
import inspect
from concurrent.futures.process import _ExceptionWithTraceback, _rebuild_exc
from functools import partial
from itertools import combinations

import pytest
import triton
import triton.language as tl
from torch._inductor.compile_worker.subproc_pool import SubprocException, SubprocMain, SubprocPickler, SubprocPool
from torch._inductor.exc import InductorError
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from torchblame.target.failures import describe

pytestmark = pytest.mark.hooks


@triton.jit
def odd_range(out):
    tl.store(out + tl.arange(0, 3), 1.0)


@triton.jit
def unknown_name(out):
    tl.store(out, tmp7)  # noqa: F821


@triton.jit
def in_a_helper(out):
    unknown_name(out)


@triton.jit
def bad_assembly(out):
    tl.store(out, tl.inline_asm_elementwise("nonsense $0, $1;", "=f,f", [tl.load(out)], tl.float32, True, 1))


COMPLAINTS = {
    "odd_range": "power of 2",
    "unknown_name": "tmp7 is not defined",
    "in_a_helper": "tmp7 is not defined",
    "bad_assembly": "nonsense",
}


def build(name):
    triton.compile(ASTSource(globals()[name], {"out": "*fp32"}), target=GPUTarget("cuda", 80, 32))


def in_worker(job):
    """Does what Inductor's pool does on both sides of its pipe."""
    pickler = SubprocPickler()
    numbered = {"job_id": 0} if "job_id" in inspect.signature(SubprocMain.do_job).parameters else {}
    try:
        raise SubprocException(pickler.loads(SubprocMain.do_job(pickler, data=pickler.dumps(job), **numbered)).details)
    except SubprocException as error:
        raise error.with_name("triton_poi_fused_0") from error


def in_standard_pool(job):
    try:
        job()
    except Exception as error:
        sent = _ExceptionWithTraceback(error, error.__traceback__)
    raise _rebuild_exc(sent.exc, sent.tb)


def failure_of(action):
    with pytest.raises(InductorError) as raised:
        try:
            action()
        except Exception as error:
            raise InductorError(error, None) from None
    return describe(raised.value)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("pool", [in_worker, in_standard_pool])
@pytest.mark.parametrize("kernel", COMPLAINTS)
def test_an_error_from_a_worker_is_the_error_in_process(kernel, pool):
    here, there = failure_of(partial(build, kernel)), failure_of(partial(pool, partial(build, kernel)))
    assert there.same_as(here)
    assert (there.gist, there.raised_at) == (here.gist, here.raised_at)
    assert COMPLAINTS[kernel] in str(there)


def test_different_errors_from_workers_are_told_apart():
    kernels = ("odd_range", "unknown_name", "bad_assembly")
    failures = [failure_of(partial(in_worker, partial(build, kernel))) for kernel in kernels]
    assert not any(one.same_as(other) for one, other in combinations(failures, 2))


@pytest.mark.slow
def test_an_error_from_a_real_worker_is_the_error_in_process():
    job, pool = partial(importlib.import_module, "triton.no_such_part"), SubprocPool(1)
    try:
        there = failure_of(lambda: pool.submit(job).result())
    finally:
        pool.shutdown()
    here = failure_of(job)
    assert (there.what, there.message) == (here.what, here.message)
    assert there.same_as(here)
