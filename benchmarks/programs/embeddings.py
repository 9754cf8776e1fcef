"""Models that rotate embeddings."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_polar as tp
from programs.common import Map, Polar, Program, Random, Results, phasor, train, trainable


def rope_attention(polar: Polar, small: bool) -> Program:
    """Llama's rotary embedding in one attention layer. The table is built once."""
    batch, length, heads, dim = (2, 8, 2, 8) if small else (1, 512, 8, 64)
    random, width = Random(5), heads * dim
    angles = torch.outer(torch.arange(2.0 * length), 10000.0 ** (-torch.arange(0, dim, 2) / dim))
    parameters = x, w_qkv = trainable(
        random.normal(batch, length, width), random.normal(width, 3 * width, std=width**-0.5)
    )

    def rotate(t: Tensor, table: Tensor) -> Tensor:
        pairs = torch.view_as_complex(t.reshape(batch, length, heads, dim // 2, 2))
        return torch.view_as_real(pairs * table[:length].view(1, length, 1, -1)).flatten(3)

    def step(table: Tensor) -> Results:
        q, k, v = (x @ w_qkv).view(batch, length, 3, heads, dim).unbind(2)
        q, k, v = (t.transpose(1, 2) for t in (rotate(q, table), rotate(k, table), v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return train(out.square().mean(), parameters, out)

    return Program(partial(step, phasor(polar, angles)), partial(step, tp.cis(angles)))


def rope_cache(polar: Polar, small: bool) -> Program:
    """One query over a sliding cache of keys, which are rotated anew since their positions move.

    With no large matrix product, the time goes to the keys times a table broadcast over the heads.
    """
    batch, length, heads, dim = (2, 8, 2, 8) if small else (2, 1024, 8, 64)
    random = Random(14)
    angles = torch.outer(torch.arange(1.0 * length), 10000.0 ** (-torch.arange(0, dim, 2) / dim))
    values = random.normal(batch, heads, length, dim)
    parameters = query, keys = trainable(
        random.normal(batch, 1, heads, dim), random.normal(batch, length, heads, dim)
    )

    def rotate(t: Tensor, table: Tensor) -> Tensor:
        pairs = torch.view_as_complex(t.unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * table[:, None]).flatten(3).transpose(1, 2)

    def step(table: Tensor) -> Results:
        out = F.scaled_dot_product_attention(rotate(query, table[-1:]), rotate(keys, table), values)
        return train(out.square().mean(), parameters, out)

    table = phasor(polar, angles)
    return Program(partial(step, table), partial(step, tp.cart(table)))


def rotate_kge(polar: Polar, small: bool) -> Program:
    """RotatE: score = margin - sum |head * e^{i relation} - tail|, with sampled negatives."""
    entities, batch, tails, dim = (30, 4, 5, 8) if small else (2000, 64, 64, 500)
    random, margin = Random(6), 9.0
    span = (margin + 2) / dim
    head, link = random.integers(entities, batch), random.integers(20, batch)
    tail = random.integers(entities, batch, tails)
    parameters = entity, relation = trainable(
        random.uniform(-span, span, entities, 2 * dim), random.angles(20, dim)
    )

    def lookup(ids: Tensor) -> Tensor:
        return torch.view_as_complex(F.embedding(ids, entity).unflatten(-1, (dim, 2)))

    def step(cis: Map, modulus: Map) -> Results:
        moved = lookup(head) * cis(relation[link])
        score = margin - modulus(moved[:, None] - lookup(tail)).sum(-1)
        loss = -F.logsigmoid(score[:, 0]).mean() - F.logsigmoid(-score[:, 1:]).mean()
        return train(loss, parameters, score)

    return Program(
        partial(step, partial(phasor, polar), torch.abs),
        partial(step, tp.cis, lambda z: tp.to_polar(z).abs()),
    )
