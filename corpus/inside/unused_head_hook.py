"""Logs the gradients of both heads of a model under compiled autograd, though only one head is trained."""
import torch

torch._dynamo.config.compiled_autograd = True
seen = []


def log(gradient):
    seen.append(gradient is not None)


weight = torch.randn(2, 4, requires_grad=True)
policy, value = (weight * 3).unbind()
value.register_hook(log)


@torch.compile(backend="aot_eager")
def backward(loss):
    loss.backward()


backward(policy.square().sum())
torch.testing.assert_close(weight.grad[0], 18 * weight[0].detach())
