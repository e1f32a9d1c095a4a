"""Forecasts the stock on shelves, which get a delivery only when the average level is low."""
import torch


def restock(levels):
    front = levels[:, ::2]
    bays = torch.tensor([[0, 0, 1], [1, 1, 2], [2, 2, 0], [0, 0, 2]])
    return front.scatter_add(1, bays, torch.ones(4, 3))


def sell(levels):
    return levels[:, 1::2] - 0.5


def forecast(stock, demand):
    levels = torch.relu(stock - demand)
    low = levels.mean() < 5
    shelves = torch.cond(low, restock, sell, (levels,))
    share = shelves / (1 + shelves.sum(1, keepdim=True))
    return share.cumsum(1)


torch.manual_seed(0)
compiled = torch.compile(forecast)
for _ in range(2):
    stock, demand = 6 * torch.rand(4, 6), torch.rand(4, 6)
    expected = forecast(stock, demand)
    actual = compiled(stock, demand)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
