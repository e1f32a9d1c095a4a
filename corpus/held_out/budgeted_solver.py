"""Relaxes a temperature profile while a work counter, kept between calls, stays under budget."""
import torch


def relax(field, spent):
    source = torch.sigmoid(field - field.mean())
    spent.mul_(0.5)

    def keep_going(u):
        spent.add_(1)
        return spent < 6

    def sweep(u):
        return (0.5 * u + 0.25 * (u.roll(1) + u.roll(-1)) + 0.1 * source,)

    (smooth,) = torch.while_loop(keep_going, sweep, (field.tanh(),))
    return smooth - smooth.amin()


@torch.no_grad()
def run(step):
    torch.manual_seed(0)
    spent = torch.zeros(())
    return torch.stack([step(field, spent) for field in torch.randn(3, 16)])


expected = run(relax)
actual = run(torch.compile(relax))
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
