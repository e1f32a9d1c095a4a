"""One fault of a GPU kernel has one identity, whoever reports it. The words are torch's, Triton's and NCCL's."""

from unittest import mock

import pytest
import torch

from torchblame.model.failure import Ending
from torchblame.model.protocol.events import Faulted
from torchblame.target.agent.reporting import report_device
from torchblame.target.errors import device
from torchblame.target.failures import describe, is_ours

ILLEGAL = "CUDA error: an illegal memory access was encountered\nCUDA kernel errors might be asynchronously reported"


def caught(action):
    with pytest.raises(RuntimeError) as raised:
        action()
    return raised.value


def failure_of(message, kind=RuntimeError, **options):
    def fail():
        raise kind(message)

    return describe(caught(fail), **options)


@pytest.fixture
def faulted():
    error = torch.AcceleratorError(ILLEGAL)
    with mock.patch.object(
        device, "streams", lambda: [mock.Mock(**{"query.side_effect": error, "synchronize.side_effect": error})]
    ):
        yield


@pytest.mark.parametrize(
    "message",
    [
        "Triton Error [CUDA]: an illegal memory access was encountered",
        "CUDA driver error: an illegal memory access was encountered",
        "NCCL Error 1: unhandled cuda error\nCuda failure 700 'an illegal memory access was encountered'",
    ],
)
@pytest.mark.parametrize("compiling", [False, True])
def test_it_is_the_same_whoever_meets_it_and_when(message, compiling):
    assert failure_of(message, compiling=compiling).same_as(failure_of(ILLEGAL, torch.AcceleratorError))


def test_another_fault_is_another_failure():
    assert not failure_of("CUDA error: device-side assert triggered").same_as(failure_of(ILLEGAL))


@pytest.mark.parametrize("message", ["CUDA error: out of memory", "CUDA error: invalid argument", "misaligned address"])
def test_an_error_that_the_process_survives_is_an_ordinary_exception(message):
    assert failure_of(message).ending is Ending.EXCEPTION


def test_a_librarys_bare_status_is_taken_for_the_fault_behind_it(faulted):
    assert failure_of("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED").same_as(failure_of(ILLEGAL))


def test_it_is_not_torchblames_own_error_for_coming_to_light_in_torchblame(faulted):
    error = caught(device.synchronize)
    traceback = error.__traceback__
    while not traceback.tb_frame.f_code.co_filename.endswith("device.py"):
        traceback = traceback.tb_next
    traceback.tb_next = None  # The real call is in C++, and has no frame.
    assert not is_ours(error)


def test_a_fault_that_nothing_raised_is_reported(faulted):
    events = []
    report_device(events.append)
    assert [(type(event), event.failure.signature) for event in events] == [(Faulted, "an illegal memory access")]


def test_nothing_waits_for_a_stream_that_is_being_captured():
    cuda = {"is_initialized": lambda: True, "device_count": lambda: 2, "current_stream": lambda index: index}
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(torch._C, "_cuda_hasPrimaryContext", lambda index: index == 1, create=True),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", side_effect=[False, True]),
    ):
        assert (device.streams(), device.streams()) == ([1], [])
