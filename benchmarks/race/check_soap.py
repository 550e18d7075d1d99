"""Checks our SOAP against a published one. It needs `torch` and `pytorch-optimizer`."""

import jax
import numpy as np
import torch
from pytorch_optimizer import SOAP

from benchmarks.race.soap import scale_by_soap

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
mixing = rng.normal(size=(2, 6, 6))
theirs = [torch.zeros(shape, dtype=torch.float64, requires_grad=True) for shape in ((6, 6), (6,))]
published = SOAP(theirs, lr=1.0, betas=(0.9, 0.99), weight_decay=0.0, precondition_frequency=10)
optimizer = scale_by_soap(0.9, 0.99, lambda params: [((), (0,), (1,)), None])
ours = [np.zeros((6, 6)), np.zeros(6)]
state = optimizer.init(ours)
for _ in range(45):
    grads = [mixing[0] @ rng.normal(size=(6, 6)) @ mixing[1], rng.normal(size=6)]
    for param, grad in zip(theirs, grads, strict=True):
        param.grad = torch.tensor(grad)
    published.step()
    directions, state = optimizer.update(grads, state)
    ours = [param - direction for param, direction in zip(ours, directions, strict=True)]
for mine, other in zip(ours, theirs, strict=True):
    np.testing.assert_allclose(mine, other.detach().numpy(), atol=1e-3)
print("The two agree over 45 steps and four changes of basis.")
