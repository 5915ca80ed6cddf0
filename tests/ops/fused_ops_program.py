"""Correct float32 passes through ops whose rounding, kinks or saved values are easy to misjudge."""

import torch
from torch import nn
from torch.nn import functional as F


def penalised(net, x):
    out = net(x.requires_grad_())
    (slope,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
    return out.mean() + (slope.flatten(1).norm(dim=1) - 1).square().mean()


def penalty_through_layer_norm():
    net = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 1))
    return penalised(net, torch.randn(16, 8))


def penalty_through_images():
    net = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.GroupNorm(2, 8), nn.LeakyReLU(0.2)),
        *(nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"), nn.InstanceNorm2d(8, affine=True), nn.ELU()),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.MaxPool2d(2), nn.BatchNorm2d(8), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(72, 1)),
    )
    return penalised(net, torch.randn(4, 3, 12, 12))


def batch_norm_of_two():
    x = torch.tensor([[7.7], [-1.5]], requires_grad=True)
    return (nn.BatchNorm1d(1)(x) * torch.randn(2, 1)).sum()


def spatial_transformer_at_the_identity():
    theta = torch.eye(2, 3).repeat(2, 1, 1).requires_grad_()
    grid = F.affine_grid(theta, (2, 3, 7, 7), align_corners=False)
    return F.grid_sample(torch.randn(2, 3, 7, 7), grid, align_corners=False).square().sum()


def distances_to_itself():
    points = torch.randn(40, 8, requires_grad=True)
    return torch.cdist(points, points).neg().exp().mean()


def long_ctc():
    log_probs = torch.randn(300, 2, 20, requires_grad=True).log_softmax(2)
    return F.ctc_loss(log_probs, torch.randint(1, 20, (2, 30)), [300, 250], [30, 20])


def gaussian_density():
    root = torch.randn(4, 4, requires_grad=True)
    normal = torch.distributions.MultivariateNormal(torch.zeros(4), root @ root.T + torch.eye(4))
    return normal.log_prob(torch.randn(8, 4)).mean()


def lstm_without_biases():
    return (
        nn.LSTM(4, 6, 2, bidirectional=True, bias=False, batch_first=True)(torch.randn(3, 5, 4))[0]
        .square()
        .sum()
    )


def confident_language_model():
    """As in trained models: one word takes nearly all the probability, and all words share a direction."""
    words = (torch.randn(50_000, 8) * 0.2 + torch.eye(8)[0] * 10).requires_grad_()
    prior = torch.zeros(50_000).index_fill(0, torch.tensor(0), 17.0)
    hidden = nn.Linear(8, 8)(torch.randn(16, 8)) * torch.tensor([0.0] + [1.0] * 7)
    hidden = hidden + torch.zeros(8, requires_grad=True)
    return F.cross_entropy(hidden @ words.T + prior, torch.arange(16) % 2)


def outlying_features():
    """A few features are far larger than the others, and so is the rounding in their rows and columns."""
    x = torch.randn(64, 512) * (1 + 300 * (torch.arange(512) == 5))
    hidden = nn.Linear(512, 2048)(x) * (1 + 100 * (torch.arange(2048) % 512 == 0))
    return (hidden.sin() * torch.randn(64, 2048)).mean()


def raw_pixels():
    layers = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.InstanceNorm2d(8, affine=True)
    )
    return (layers(torch.rand(8, 3, 48, 48) * 20 + 230) - 1).abs().mean()


def long_sums():
    hidden = nn.Embedding(2, 4)(torch.randint(2, (200_000,))) + torch.rand(200_000, 4)
    return (nn.LayerNorm(4)(hidden) - 5).square().mean()


def saturated_losses():
    logits = (torch.randn(16, 4) * 3 + 25 * torch.eye(4).repeat(4, 1)).requires_grad_()
    chances = torch.linspace(-3, 16, 32, requires_grad=True).sigmoid()
    return F.cross_entropy(logits, torch.arange(16) % 4) + F.binary_cross_entropy(chances, torch.ones(32))


torch.manual_seed(0)
for loss in (
    penalty_through_layer_norm,
    penalty_through_images,
    batch_norm_of_two,
    spatial_transformer_at_the_identity,
    distances_to_itself,
    long_ctc,
    gaussian_density,
    lstm_without_biases,
    confident_language_model,
    outlying_features,
    raw_pixels,
    long_sums,
    saturated_losses,
):
    loss().backward()
