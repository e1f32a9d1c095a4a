"""Log band energies of audio frames, compiled with the C++ wrapper."""
from typing import Optional

import torch


@torch.library.custom_op("frames::taper", mutates_args=())
def taper(frames: torch.Tensor, device: Optional[torch.device] = None) -> torch.Tensor:
    return frames * torch.hann_window(frames.shape[-1], device=device)


@taper.register_fake
def _(frames, device=None):
    return torch.empty_like(frames)


def features(audio, bank):
    audio = audio - audio.mean(1, keepdim=True)
    frames = audio.view(len(audio), -1, 16)
    frames = taper(frames)
    energy = (frames.square() @ bank).add(1e-3).log()
    return (energy - energy.amax(1, keepdim=True)).clamp(min=-4)


torch.manual_seed(0)
audio, bank = torch.randn(3, 96), torch.rand(16, 4)
expected = features(audio, bank)
actual = torch.compile(features, options={"cpp_wrapper": True})(audio, bank)
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
