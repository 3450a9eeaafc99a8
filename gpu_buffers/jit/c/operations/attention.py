"""Scaled dot-product attention over short sequences, such as a team's agents. torch's kernel is for long ones."""

import math
from typing import Any

import torch

from ...trace import View
from ..statements import Builder, Unsupported, dense_strides, expanded, permuted, position, spliced
from .reductions import multiply, total
from .table import row

MOST_SCORES = 2**20  # more would leave the cache, which torch's kernel never does


def by_head(b: Builder, x: View) -> View:
    """[batch, heads, ...] as [batch · heads, ...]."""
    if x.shape[1] > 1 and x.strides[0] != x.shape[1] * x.strides[1]:
        x = b.copy(x, b.new(x.shape, x.dtype))
    return x._replace(
        shape=(x.shape[0] * x.shape[1], *x.shape[2:]), strides=(x.strides[x.shape[1] > 1], *x.strides[2:])
    )


def product(b: Builder, left: View, right: View) -> View:
    """Of matrices in the last two of four axes."""
    shape = (*left.shape[:3], right.shape[3])
    return multiply(b, by_head(b, left), by_head(b, right))._replace(shape=shape, strides=dense_strides(shape))


def transposed(x: View) -> View:
    return permuted(x, (0, 1, 3, 2))


def scores_of(b: Builder, query: View, key: View, is_causal: bool, mask: View | None, scale: float) -> View:
    """[batch, heads, keys, queries], so that a sum over keys is along an outer axis, and vectorises."""
    if (
        query.dtype != torch.float32
        or query.shape[:2] != key.shape[:2]
        or math.prod(query.shape[:3]) * key.shape[2] > MOST_SCORES
    ):
        raise Unsupported
    scores = product(b, key, transposed(query))
    bias = transposed(expanded(mask, transposed(scores).shape)) if mask else 0
    scores = b.map("{x} * {scale} + {bias}", b.new(scores.shape, scores.dtype), x=scores, scale=scale, bias=bias)
    if not is_causal:
        return scores
    later = b.map("{k} > {q}", gives=torch.bool, k=position(scores.shape, 2), q=position(scores.shape, 3))
    return b.map("{mask} ? -INF : {x}", x=scores, mask=later)


@row("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    b: Builder, out: Any, query: View, key: View, value: View, is_causal: bool, attn_mask: Any, scale: Any
) -> None:
    scores = scores_of(b, query, key, is_causal, attn_mask, query.shape[3] ** -0.5 if scale is None else scale)
    # As in torch, a query that may see no key gets zeros.
    most = b.map("{x} == -INF ? 0 : {x}", x=b.reduce("MAX", scores, [2]))
    powers = b.map("exp_f32({x} - {most})", x=scores, most=most)
    summed = total(b, powers, [2], "{x} == 0 ? 1 : {x}")
    b.map("{most} + log_f32({x})", spliced(out[1], 2, 0, [1]), most=most, x=summed)
    b.copy(product(b, transposed(b.map("{x} / {y}", x=powers, y=summed)), value), out[0])


@row("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    b: Builder, results: Any, grad_out: View, query: View, key: View, value: View, logsumexp: View, dropout_p: float,
    is_causal: bool, attn_mask: Any, scale: Any,
) -> None:  # fmt: skip
    if dropout_p:
        raise Unsupported
    scale = query.shape[3] ** -0.5 if scale is None else scale
    scores = scores_of(b, query, key, is_causal, attn_mask, scale)
    chances = b.map("exp_f32({x} - {y})", x=scores, y=spliced(logsumexp, 2, 0, [1]))
    weighted = b.map("{p} * {g}", p=chances, g=product(b, value, transposed(grad_out)))
    slopes = b.map("({x} - {p} * {sum}) * {scale}", x=weighted, p=chances, sum=total(b, weighted, [2]), scale=scale)
    factors = (transposed(slopes), key), (slopes, query), (chances, grad_out)
    for result, pair in zip(results, factors, strict=True):
        b.copy(product(b, *pair), result)
