"""A denoiser whose noise level follows a four-step cycle."""
import torch


def denoise(x, noise, weight, step):
    x = torch.nn.functional.layer_norm(x, (16,))
    level = float(step % 4)
    noisy = x + noise * level
    hidden = torch.nn.functional.silu(noisy @ weight)
    restored = noisy - hidden @ weight.t()
    return (restored - x).square().mean(1)


torch.manual_seed(0)
x, noise, weight = torch.randn(5, 16), torch.randn(5, 16) / 10, torch.randn(16, 8) / 4
compiled = torch.compile(denoise)
for step in range(2, 7):
    expected = denoise(x, noise, weight, step)
    actual = compiled(x, noise, weight, step)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
