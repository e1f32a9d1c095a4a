"""Computes a signal level and an integrity digest for sensor packets whose header is sent twice."""
import torch


def summarise(header, payload):
    readings = payload.float() / 255
    level = (readings - readings.mean()).square().mean().sqrt()
    magnitude = header.abs()
    complement = -magnitude
    digest = torch.cat([complement, complement]).sum()
    parity = (payload & 1).sum()
    return level, digest + parity


def receive(step):
    torch.manual_seed(0)
    results = []
    for _ in range(3):
        header = torch.randint(1, 256, (2,), dtype=torch.uint8)
        payload = torch.randint(0, 256, (48,), dtype=torch.uint8)
        results.append(step(header, payload))
    return results


expected = receive(summarise)
actual = receive(torch.compile(summarise))
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
