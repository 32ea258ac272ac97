"""The reference workloads as a PyTorch user would write them, under the same names.

Arguments and results have the shapes that they have in JAX, so images are in channels-last order.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

# Layers


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias, approximate="tanh")


def softmax(x: Tensor) -> Tensor:
    return torch.softmax(x, -1)


def layer_norm(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, scale.shape, scale, bias)


def residual_rms_norm(x: Tensor, residual: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return F.rms_norm(total, scale.shape, scale, eps=1e-6), total


def batch_norm_relu(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    normed = F.batch_norm(x.permute(0, 3, 1, 2), None, None, scale, bias, training=True)
    return F.relu(normed).permute(0, 2, 3, 1)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), targets.long())


def column_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x.float(), 0, correction=0)
    return mean, variance


def adamw(param: Tensor, grad: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    grad = grad.float()
    grad = grad / grad.square().sum().sqrt().clamp(min=1.0)
    m = 0.9 * m + 0.1 * grad
    v = 0.999 * v.abs() + 0.001 * grad * grad
    return param - 1e-3 * (m / (v.sqrt() + 1e-8) + 0.01 * param), m, v


# Index-heavy layers and stencils


def swiglu(packed: Tensor) -> Tensor:
    gate, up = packed.chunk(2, -1)
    return F.silu(gate) * up


def dropout_residual_layer_norm(x: Tensor, residual: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return layer_norm(F.dropout(x, 0.1) + residual, scale, bias)


def group_norm_silu(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(x.permute(0, 3, 1, 2), 32, scale, bias)).permute(0, 2, 3, 1)


def rope(x: Tensor) -> Tensor:
    _, length, _, width = x.shape
    frequency = 10000.0 ** (-torch.arange(0, width, 2, device=x.device) / width)
    angle = torch.arange(length, device=x.device)[:, None] * frequency
    cos, sin = angle.cos()[:, None], angle.sin()[:, None]
    a, b = x.chunk(2, -1)
    turned = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
    return turned.transpose(1, 2).to(x.dtype).contiguous()


def transpose_add(x: Tensor, y: Tensor) -> Tensor:
    return F.relu(x.T + y).contiguous()


def _box3(x: Tensor) -> Tensor:
    rows = x[:-2] + x[1:-1] + x[2:]
    return rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]


def harris(image: Tensor) -> Tensor:
    dx = (image[1:-1, 2:] - image[1:-1, :-2]) / 2
    dy = (image[2:, 1:-1] - image[:-2, 1:-1]) / 2
    xx, yy, xy = _box3(dx * dx), _box3(dy * dy), _box3(dx * dy)
    return xx * yy - xy * xy - 0.04 * (xx + yy) ** 2


def diffuse(u: Tensor) -> Tensor:
    for _ in range(4):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        inside = 0.6 * u[1:-1, 1:-1] + 0.1 * around
        u = u.clone()
        u[1:-1, 1:-1] = inside
    return u


# Contractions


def dense_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(torch.addmm(bias, x, weight), approximate="tanh")


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def linear_cross_entropy(hidden: Tensor, embedding: Tensor, targets: Tensor) -> Tensor:
    return cross_entropy(F.linear(hidden, embedding), targets)
