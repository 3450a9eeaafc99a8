"""Random torch programs, and their generated C beside eager. As a script, it tries the seeds in a range."""

import math
import random
import sys

import torch
import torch.nn.functional as F  # noqa: F401 (the programs use it)

from gpu_buffers.jit import Compiler
from gpu_buffers.jit.check import Changes
from gpu_buffers.jit.program import Program
from gpu_buffers.jit.recorder import Recorder

DTYPES = [torch.float32] * 5 + [torch.float64, torch.int64, torch.int64, torch.int32, torch.int16, torch.int8]
DTYPES += [torch.uint8, torch.bool]
SIZES = [1, 2, 3, 4, 5, 8, 9, 17, 32, 70, 128]
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e30, -1e-30]
# x and y are earlier values of fitting shapes, d and e axes of x, n the size of d, s a number and T a dtype.
VIEWS = """
x.transpose(d, e); x.narrow(d, n // 3, n - n // 3); x.select(d, -1); x.unsqueeze(d); x.flatten(); x[..., ::2]
x.unsqueeze(d).expand(*x.shape[:d], 3, *x.shape[d:]); x.unfold(d, 2, 1); x.diagonal(0, d, e)
(x > 0 if x.is_floating_point() else x).view(torch.int16); x.unflatten(d, (2, -1)); x.reshape(-1, n); x.contiguous()
x.clone(); x.detach()
"""
# Both sides round these alike, so what follows may branch on them. small() makes sums and products exact.
EXACT = """
x + y; x - y; x * y; x / (y + 0); x + s; s - x; x * s; x / s; -x; x.abs(); x.sign(); x.relu(); x.square()
torch.add(x, y, alpha=2); x % y; x // y; x % s; x // s; torch.maximum(x, y); torch.minimum(x, y); x.clamp(-1, 2)
x.clamp(min=y); x.clamp(max=s); x.floor(); x.ceil(); x.round(); x.trunc(); x > y; x <= y; x == y; x != s; x >= s
x < s; x & y; x | y; x ^ y; ~x; x.isnan(); x.isinf(); x.logical_not(); x.logical_and(y); x.logical_or(y)
x.logical_xor(y); torch.where(y > 0, x, y); torch.where(y > 0, s, x); x.masked_fill(y > 1, s); x.double(); x.float()
x.bool(); small(x).nan_to_num().to(T); x.long() if not x.is_floating_point() else x
x.to(torch.half).clone()[..., ::2].float(); torch.cat([x, y], d); torch.stack([x, y, x], d); F.pad(x, (1, 2), value=3)
F.pad(x, (-1, 1, 2, -1)); x.repeat(2, *x.dim() * [2]); torch.full_like(x, s); x.new_ones(3, n)
torch.arange(2, 2 + 3 * n, 3); torch.tensor([s] * n); torch.rand_like(x); torch.randint(-3, 9, x.shape)
torch.neg(x, out=x.new_empty(0)); x.flip(d); x.sort(dim=d, stable=True)[1]; x.amax(d); x.amin((d, e), keepdim=True)
x.max(); x.max(d)[1]; x.min(d, keepdim=True)[0]; x.argmax(d); x.argmin(); x.any(d); x.all(); small(x).sum(d)
small(x).sum(); small(x).sum((d, e), keepdim=True); small(x).sum(d, dtype=torch.float64); small(x).cumsum(d)
small(x) @ small(y).mT; small(x).mT @ small(y); small(x) @ small(x).flatten()[:n]
torch.addmm(small(y)[:, :1], small(x), small(y).T, alpha=2); torch.baddbmm(small(x)[..., :1], small(x), small(y).mT)
x.index_select(d, index(y, n).flatten()[:40]); x.gather(d, index(y, n)); x[index(y, len(x)).flatten()[:9] - len(x)]
x[:, index(y, x.shape[1]).flatten()[:5]]; x[order(len(x)), ..., order(len(x)) % x.shape[-1]]
F.embedding(index(y, len(x)).flatten()[:6], x); x.scatter(d, index(y, n), 2)
small(x).scatter_add(d, index(x, n), small(x)); small(x).index_add(d, index(y, n).flatten()[:n], small(x))
x.index_copy(d, order(n), x)
"""
WRITES = """
x.add_(y); x.mul_(s); x.sub_(x); x.copy_(y.to(x.dtype) if y.dtype == x.dtype else y > 0); x.zero_(); x.fill_(s)
x.relu_(); x.clamp_(max=1); x.masked_fill_(y < 0, s); x.logical_or_(y); torch.add(y.expand_as(x), 1, out=x)
torch.mul(x, y.expand_as(x), out=x); x.copy_(x.flip(d)); x.index_copy_(d, order(n), x.clone())
x.index_put_((order(len(x))[:2],), x[-1].clone()); x.scatter_(d, index(y, n), 1)
x.select(d, 0).copy_(x.select(d, -1)); x.select(d, 0).add_(x.select(d, n // 2))
x.narrow(d, 1, n - 1).add_(x.narrow(d, 0, n - 1)); x.add_(x.transpose(d, e)); x.copy_(small(x)).cumsum_(d)
x.copy_(small(x)).index_put_((index(y, len(x)).flatten()[:7],), x.new_ones(()), True)
"""
# These differ in their last digits, so nothing is computed from them.
ROUNDED = """
x.exp(); x.log(); x.log1p(); x.expm1(); x.tanh(); x.sigmoid(); x.sqrt(); (x + 0).rsqrt(); (x + 0).reciprocal()
x.sin(); x.cos(); x ** 3; x ** -2; x.abs() ** 1.7; 2 ** small(x); torch.atan2(x + 0, y + 0); F.softplus(x); F.elu(x)
F.silu(x); F.leaky_relu(x); torch.lerp(small(x), small(y), 0.3)
torch.addcmul(small(x), small(y), small(y), value=0.1); small(x).mean(d); small(x).std(d); small(x).var()
small(x).norm(dim=d); x.softmax(d); x.log_softmax(d); F.layer_norm(small(x), x.shape[d:])
gradient(lambda v: v.tanh() * v.sigmoid(), x); gradient(lambda v: v.softmax(d) + v.log_softmax(e), x)
gradient(F.softplus, x); gradient(lambda v: F.elu(v).relu()[..., 1::2], x)
gradient(lambda v: v.select(d, -1).square(), x)
gradient(lambda v: F.layer_norm(v + order(v.shape[-1]), v.shape[-1:], v[0], v[-1]), x.flatten(0, -2))
"""
KINDS = [
    [each.strip() for each in text.strip().replace("\n", ";").split(";")] for text in (VIEWS, EXACT, WRITES, ROUNDED)
]


def small(x):
    return x.clamp(-4, 4).round() if x.is_floating_point() else x


def index(x, size):
    return (x.clamp(-99, 99).nan_to_num() if x.is_floating_point() else x).long() % size


def order(size):
    return size - 1 - torch.arange(size)


def gradient(function, x):
    x = small(x).nan_to_num().requires_grad_()
    y = function(x)
    return torch.autograd.grad(y, x, torch.arange(y.numel()).view(y.shape) % 3 - 1.0)[0]


def values(shape, dtype, generator):
    """With many ties, and now and then a number that is hard to get right."""
    x = torch.randint(-12, 13, shape, generator=generator)
    rare = torch.rand(shape, generator=generator) < 0.02 * torch.randint(2, (), generator=generator)
    if dtype.is_floating_point:
        special = torch.tensor(SPECIAL)[torch.randint(len(SPECIAL), shape, generator=generator)]
        return torch.where(rare, special, x * 0.37).to(dtype)
    if dtype == torch.bool:
        return x > 0
    return torch.where(rare, torch.iinfo(dtype).max, x).to(dtype)


def inputs_for(layouts, seed):
    generator = torch.Generator().manual_seed(seed)
    return [values(shape, dtype, generator).permute(axes) for shape, axes, dtype in layouts]


def as_functions(lines):
    return [(eval(f"lambda x, y: {code}", globals() | names), x, y, rounded) for code, x, y, names, rounded in lines]


def run(functions, inputs, kept=None):
    pool, results = list(inputs), []
    for function, x, y, rounded in functions:
        value = function(pool[x], pool[y])
        results.append(value)
        pool += [] if rounded else [value]
    return pool if kept is None else [results[number] for number in kept]


def invent(seed, length=30):
    """Lines that torch accepts, the inputs' layouts, and which results to return. The rest stay in registers."""
    rng = random.Random(seed)
    sizes, layouts = [rng.choice(SIZES[:8]), rng.choice(SIZES), rng.choice(SIZES)], []
    for _ in range(4):
        shape = [size if rng.random() < 0.85 else 1 for size in sizes[rng.choice([0, 0, 1, 1, 2, 3]) :]]
        stored = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else list(range(len(shape)))
        layouts.append(([shape[i] for i in stored], [stored.index(i) for i in range(len(shape))], rng.choice(DTYPES)))
    lines, pool = [], inputs_for(layouts, seed)
    while len(lines) < length:
        kind = rng.choices(range(4), (3, 10, 4, 3))[0]
        x, y = (max(rng.randrange(len(pool)) for _ in range(rng.choice([1, 3]))) for _ in range(2))
        d, e = (rng.randrange(max(pool[x].dim(), 1)) for _ in range(2))
        names = {
            "d": d,
            "e": e,
            "n": (*pool[x].shape, 1)[d],
            "s": rng.choice([2, -3, 1, 0.5, -1.3]),
            "T": rng.choice(DTYPES),
        }
        line = (code := rng.choice(KINDS[kind]), x, y, names, kind == 3)
        repeats = any(size > 1 and not stride for size, stride in zip(pool[x].shape, pool[x].stride(), strict=True))
        if (kind == 2 and repeats) or pool[x].numel() * (pool[y].numel() if "@" in code else 1) > 10**8:
            continue
        try:
            value = eval(code, globals() | names | {"x": pool[x], "y": pool[y]})
        except (RuntimeError, IndexError, TypeError, ValueError, AssertionError, ZeroDivisionError):
            continue
        if kind == 2 or 0 < value.numel() < 300_000:
            lines.append(line)
            pool += [] if kind == 3 else [value]
    return lines, layouts, [number for number, line in enumerate(lines) if line[-1] or rng.random() < 0.4]


def fail(cause):
    raise AssertionError(cause)


def compare(seed, compiler):
    """Record on some values and replay on others, with no check in between. False if eager refuses those values."""
    lines, layouts, kept = invent(seed)
    theirs, ours = inputs_for(layouts, seed + 1), inputs_for(layouts, seed)
    functions = as_functions(lines)
    recorder = Recorder(lambda: run(functions, ours, kept), Changes())
    try:
        torch.manual_seed(seed)
        wanted = run(functions, theirs, kept)
        recorder.record()
    except RuntimeError as error:
        assert "ZeroDivision" in str(error)
        return False
    assert not recorder.trace.problem, recorder.trace.problem
    program = Program(recorder.trace, compiler)
    for own, fresh in zip(ours, inputs_for(layouts, seed + 1), strict=True):
        own.copy_(fresh)
    torch.manual_seed(seed)
    results = program.run()
    for number, result, right in zip([*kept, *[None] * len(ours)], [*results, *ours], [*wanted, *theirs], strict=True):
        tolerance = 2e-5 if compiler and number is not None and lines[number][-1] else 0
        about = f"seed {seed}, {'an input' if number is None else lines[number]}: "
        atol = tolerance * (100 if number is not None and "layer_norm" in lines[number][0] else 1)
        torch.testing.assert_close(result, right, rtol=tolerance, atol=atol, equal_nan=True, msg=about.__add__)
    return True


if __name__ == "__main__":
    shared = Compiler(fail)
    print(sum(compare(seed, shared) for seed in range(int(sys.argv[1]), int(sys.argv[2]))), "programs agree")
