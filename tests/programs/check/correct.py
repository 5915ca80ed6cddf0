"""Correct uses of autograd, all of which the gradient check must verify. Arguments choose among them."""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.func import functional_call, grad, jacrev, vmap
from torch.utils.checkpoint import checkpoint

SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def leaf(*shape, dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype, requires_grad=True)


def mlp(*hidden):
    return nn.Sequential(nn.Linear(6, 16), *hidden, nn.Linear(16, 3))


def fit(model, x=None):
    x = torch.randn(12, 6) if x is None else x
    F.cross_entropy(model(x).float(), torch.arange(len(x)) % 3).backward()


class Square(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, g):
        return 2 * ctx.saved_tensors[0] * g


@scenario
def float64():
    fit(mlp(nn.GELU()).double(), torch.randn(12, 6, dtype=torch.float64))


@scenario
def autocast():
    model = mlp(nn.ReLU(), nn.LayerNorm(16), nn.Linear(16, 16), nn.Tanh())
    with torch.autocast("cpu", torch.bfloat16):
        loss = F.cross_entropy(Square.apply(model(torch.randn(12, 6))), torch.arange(12) % 3)
    loss.backward()


@scenario
def pure_bfloat16():
    fit(mlp(nn.SiLU()).bfloat16(), torch.randn(12, 6).bfloat16())


@scenario
def dropout_and_batch_norm():
    fit(mlp(nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Dropout(0.4), nn.AlphaDropout(0.1)))


@scenario
def tied_weights():
    embed = nn.Embedding(9, 8, padding_idx=0)
    tokens = torch.randint(9, (4, 5))
    F.cross_entropy((embed(tokens).tanh() @ embed.weight.t()).flatten(0, 1), tokens.flatten()).backward()


@scenario
def checkpoints():
    block = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.2), nn.Tanh())
    h = block(torch.randn(5, 6))
    h = checkpoint(lambda t: Square.apply(block(t)), h, use_reentrant=True)
    checkpoint(lambda t: Square.apply(block(t)), h, use_reentrant=False).sum().backward()


@scenario
def accumulation():
    model = mlp(nn.Softplus())
    for _ in range(4):
        fit(model)


@scenario
def several_losses():
    h = mlp(nn.ELU())(torch.randn(7, 6))
    first, second = h.pow(2).mean(), h.logsumexp(1)
    first.backward(retain_graph=True)
    torch.autograd.backward([first, second], [torch.tensor(0.5), torch.randn(7)])


@scenario
def gradient_by_intermediates_and_views():
    w, points = leaf(2, 4), leaf(5, 2)
    x, t = points[:, :1], points[:, 1:]
    h = torch.cat([x, t], 1) @ w
    u = h.sin() * x + points.sum(1, keepdim=True)
    torch.autograd.grad(u.sum(), [h, x, w], retain_graph=True)
    (u_x,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
    (u_xx - u).pow(2).mean().backward()


@scenario
def gradient_penalty():
    critic = nn.Sequential(nn.Conv2d(1, 3, 3), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(27, 5), nn.ReLU(), nn.Linear(5, 1))
    x = leaf(4, 1, 5, 5)
    (slope,) = torch.autograd.grad(Square.apply(critic(x)).sum(), x, create_graph=True)
    (slope.flatten(1).norm(dim=1) - 1).pow(2).mean().backward()


@scenario
def inner_loop():
    model = mlp(nn.Tanh())
    weights = dict(model.named_parameters())
    x, y = torch.randn(8, 6), torch.arange(8) % 3
    for _ in range(2):
        steps = torch.autograd.grad(F.cross_entropy(functional_call(model, weights, x), y), weights.values(), create_graph=True)
        weights = {name: w - 0.1 * step for (name, w), step in zip(weights.items(), steps)}
    F.cross_entropy(functional_call(model, weights, x), y).backward()


@scenario
def function_transforms():
    w, x = torch.randn(4, 3), torch.randn(5, 4)
    loss = lambda w, row: (row @ w).tanh().pow(2).sum()
    grad(loss)(w, x[0])
    vmap(grad(loss), in_dims=(None, 0))(w, x)
    jacrev(lambda row: (row @ w).sin())(x[1])
    grad(lambda w: grad(loss)(w, x[2]).pow(2).sum())(w)


@scenario
def transform_inside_autograd():
    w, x = leaf(4, 3), torch.randn(5, 4)
    forces = vmap(grad(lambda row: (row @ w).tanh().sum()))(x)
    forces.pow(2).sum().backward()


@scenario
def writes_through_views():
    w = leaf(4, 4)
    h = w * 2
    row = h[1]
    h[:, 2] *= 3
    h.diagonal().add_(w[0])
    out = torch.zeros(3, 4)
    out[0], out[2, 1:] = row, h[3, :3].exp()
    out.t_().unsqueeze_(0)
    (out.cumsum(1) * h.sum()).sum().backward()


@scenario
def declared_constants():
    w = leaf(3, 4)
    h = w.exp()
    with torch.no_grad():
        scale, part = h.sum(), h[0]
    (h * h.detach() / scale + part * w[1]).sum().backward()


@scenario
def hooks():
    w = leaf(5)
    w.register_hook(lambda g: g.clamp(-0.1, 0.1))
    h = w.sin().view(1, 5)
    h.register_hook(lambda g: -3 * g)
    h.retain_grad()
    (h.exp().sum() + w.sum()).backward()


@scenario
def hook_that_removes_nan():
    h = leaf(8).tanh()
    part = h * (h > 0)
    part.register_hook(lambda g: g.nan_to_num(0, 0, 0))
    part.sqrt().sum().backward()


@scenario
def ties():
    w = torch.tensor([0.0, 0.0, 0.1, 0.1, 1.0, -1.0], requires_grad=True)
    kinks = [w.relu(), w.abs(), w.clamp(0, 0.1).clamp(max=0.1), w.amax(0), w.sort().values, F.hardtanh(w), torch.maximum(w, w.flip(0))]
    sum((k * torch.randn(k.shape)).sum() for k in kinks).backward()


@scenario
def masked_attention():
    q, k, v = leaf(2, 2, 4, 8), leaf(2, 2, 4, 8), leaf(2, 2, 4, 8)
    scores = (q @ k.mT).masked_fill(torch.ones(4, 4).triu(1).bool(), -torch.inf)
    (scores.softmax(-1) @ v + F.scaled_dot_product_attention(q, k, v, is_causal=True)).pow(2).mean().backward()


@scenario
def saturated():
    w = (8 * torch.randn(30)).requires_grad_()
    (w.tanh().sum() + F.binary_cross_entropy_with_logits(w, (w > 0).float())).backward()


@scenario
def zero_gradient():
    leaf(3, 5).softmax(1).sum().backward()


@scenario
def bias_before_batch_norm():
    for _ in range(8):
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
        (model(torch.randn(6, 4)) + 30).square().mean().backward()


@scenario
def symmetric_matrices():
    class LogDet(Function):
        @staticmethod
        def forward(ctx, a):
            ctx.save_for_backward(a)
            return (a.tril() + a.tril(-1).t()).logdet()

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0].inverse()

    a = leaf(4, 4)
    LogDet.apply(a @ a.t() + torch.eye(4)).backward()
    torch.linalg.eigvalsh(a + a.t()).pow(3).sum().backward()


@scenario
def tiny_and_huge():
    w = leaf(20)
    (w.sin().sum() * 1e-20).backward()
    (w.cos().sum() * 1e20).backward()


@scenario
def odd_layouts():
    flat = torch.randn(40)
    w = flat[4:28].view(4, 6).t().requires_grad_()
    conv = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    image = torch.randn(2, 3, 5, 5).contiguous(memory_format=torch.channels_last)
    (conv(image).flatten(1)[:, :6] @ w).pow(2).sum().backward()
    (leaf(0, 3).sum() + leaf(()).expand(3).unfold(0, 2, 1).prod()).backward()
    leaf(3).backward(torch.ones(3))


@scenario
def functions_of_many_kinds():
    class Pair(Function):
        @staticmethod
        def forward(ctx, a, b, index):
            ctx.save_for_backward(a, b, index)
            top = (a * b).argmax()
            ctx.mark_non_differentiable(top)
            return a * b, a[index].exp(), top

        @staticmethod
        def backward(ctx, g, h, _):
            a, b, index = ctx.saved_tensors
            return (g * b).index_add(0, index, h * a[index].exp()), g * a, None

    class Double(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

        @staticmethod
        def backward(ctx, g):
            return 2 * g

    class Same(Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, g):
            return g

    class Rectify(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.where(x > 0, x, 0)

        @staticmethod
        def backward(ctx, g):
            return g * (ctx.saved_tensors[0] >= 0)

    w = leaf(6)
    h = w.tanh()
    product, picked, _ = Pair.apply(h, h, torch.tensor([0, 0, 3]))
    unused, _, _ = Pair.apply(w, torch.randn(6), torch.tensor([1]))
    Double.apply(unused[2:4])
    zeros = Rectify.apply(F.pad(w, (0, 100)) * torch.randn(106) + 0 * w[0])
    (Double.apply(product).sum() + picked.sum() + (Same.apply(w) * Same.apply(h) * h * unused).sum() + zeros.sum()).backward()


@scenario
def solver_by_bisection():
    class Root(Function):
        @staticmethod
        def forward(ctx, x):
            low, high = torch.full_like(x, -4), torch.full_like(x, 4)
            for _ in range(50):
                middle = (low + high) / 2
                above = middle**3 + middle > x
                low, high = torch.where(above, low, middle), torch.where(above, middle, high)
            ctx.save_for_backward(middle)
            return middle

        @staticmethod
        def backward(ctx, g):
            return g / (3 * ctx.saved_tensors[0] ** 2 + 1)

    Root.apply(leaf(40)).sin().sum().backward()


@scenario
def numpy_function():
    class Sinc(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x.detach().numpy()
            return torch.from_numpy(np.sin(ctx.x) * ctx.x)

        @staticmethod
        def backward(ctx, g):
            return g * torch.from_numpy(np.cos(ctx.x) * ctx.x + np.sin(ctx.x))

    Sinc.apply(leaf(50, 4).tanh()).pow(2).mean().backward()


@scenario
def sparse_adjacency():
    adjacency = (torch.rand(20, 20) < 0.2).float().to_sparse()
    torch.mm(adjacency, leaf(20, 3).sin()).tanh().sum().backward()


@scenario
def unknown_op():
    a = leaf(4, 4)
    torch.linalg.cholesky(a @ a.t() + torch.eye(4)).diagonal().log().sum().backward()
    torch.linalg.matrix_exp(a * 0.3).sum().backward()


for run in SCENARIOS:
    if run.__name__ in sys.argv[1:] or len(sys.argv) == 1:
        torch.manual_seed(0)
        run()
