"""The optimizers' operators in float64, for test_references.py: torch's own where it has one."""

import math
from functools import partial

import numpy as np
import torch


def _by_torch(optimizer, value, moments, keys, step):
    optimizer.state[value] = {**dict(zip(keys, moments, strict=False)), "step": torch.tensor(step)}
    optimizer.step()


def adam(value, moments, step, rate, _, beta1, beta2, eps, decay, decoupled, maximize, corrected):
    options = {"maximize": maximize, "decoupled_weight_decay": decoupled}
    own = torch.optim.Adam([value], rate, (beta1, beta2), eps, decay, len(moments) == 3, **options)
    keys = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"
    _by_torch(own, value, moments, keys, step if corrected else 1e9)  # late, nothing is corrected


def adagrad(value, moments, step, rate, _, lr_decay, eps, decay, maximize):
    own = torch.optim.Adagrad([value], rate, lr_decay, decay, eps=eps, maximize=maximize)
    _by_torch(own, value, moments, ["sum"], step)


def lion(value, moments, step, rate, _, beta1, beta2, decay, maximize):
    grad = -value.grad if maximize else value.grad
    sign = np.sign(torch.lerp(grad, moments[0], beta1).numpy())
    value -= rate * (torch.tensor(sign) + decay * value)
    moments[0].lerp_(grad, 1 - beta2)


def lamb(value, moments, step, rate, index, beta1, beta2, eps, inner, decay, *rest):
    least, most, maximize, corrected, squares, passes, store = rest
    if passes & 1:
        moments[0].lerp_(-value.grad if maximize else value.grad, 1 - beta1)
        moments[1].lerp_(value.grad**2, 1 - beta2)

    def direction(moments):
        taken = step + passes % 2
        first, second = (
            m / (1 - b**taken) ** corrected for m, b in zip(moments, (beta1, beta2), strict=True)
        )
        return first / (torch.sqrt(second + inner) + eps) + decay * value

    if passes & 1:
        squares[index] = torch.stack([value.norm(), direction(moments).norm()]) ** 2
    if passes & 2:
        own, update = squares[index].double().sqrt()
        ratio = 1 if own == 0 or update == 0 else (own / update).clip(least, most)
        value -= rate * ratio * direction(store() if passes & 1 else moments)


# The rule, and whether each moment has a sign.
RULES = {adam: (1, 0, 0), adagrad: (0,), lion: (1,), lamb: (1, 0)}


def _decoded(codes, offsets, is_signed):
    codes = codes.flatten().numpy().astype(int)
    sizes = codes % 128 if is_signed else codes
    field, base = np.divmod(offsets.numpy().astype(int).repeat(256)[: len(codes)], 2**11)
    bits = base * 2**20 + sizes * 2 ** np.where(field, field + 17, 20)
    bits[(sizes == 0) & (bool(is_signed) | (field > 0))] = 0
    values = bits.astype(np.uint32).view(np.float32)
    return torch.tensor(values * (1 - codes // 128 * 2) if is_signed else values)


def _encode(values, codes, offsets, is_signed, step, divisor):
    values, found, highest = values.float().flatten().numpy(), [], 255 // (1 + is_signed)
    first = step // 8
    for mixer in (0x21F0AAAD, 0x735A2D97):
        first = (first ^ first // 2**15) * mixer % 2**32
    first += step % 8 * 2654435769
    for number, start in enumerate(range(0, len(values), 256)):
        block = values[start : start + 256]
        bits = (
            np.where(np.isnan(block), np.float32("nan"), np.abs(block)).view(np.uint32).astype(int)
        )
        matters = np.abs(block) >= 2.0 ** (-32 if is_signed else -64)
        moves = bits > 0
        if divisor is not None:  # half of a float's bits are about those of its root
            own = np.abs(divisor.float().flatten().numpy()[start : start + 256]).view(np.uint32)
            moves &= bits >= own // 2 + 127 * 2**22 - 8 * 2**23
        for dropped in range(18, 23 if np.isnan(block).any() else 24):
            needed = bits[{18: bits > 0, 19: bits > 0, 20: moves}.get(dropped, moves & matters)]
            if all(bits.max() - needed <= (highest - 7) * 2**dropped):
                break
        size, unit = 2**dropped, 2 ** max(dropped, 20)
        base = max(0, math.ceil((bits.max() - highest * size) / unit)) * unit
        offsets[number] = (dropped - 17) * 2**11 + base // 2**20
        dither = (np.arange(len(block)) * 3242174889 + first) % 2**32 * size // 2**32
        sizes = np.maximum((bits - base + dither) // size, 0 if is_signed else bits > 0)
        found += list(sizes + 128 * is_signed * (block < 0))
    codes.copy_(torch.tensor(found).view(codes.shape))


def _on_lists(rule, is_coded, params, grads, *args):
    signs = RULES[rule]
    kept, (rests, *args) = (
        [tensors for tensors in args[: len(signs)] if tensors],
        args[len(signs) :],
    )
    offsets, steps, lr_scale, scale, found_inf, lr, *settings, unscale = (
        args if is_coded else (0, *args)
    )
    is_first = rule is not lamb or settings[-1] & 1

    def load(i):
        if not is_coded:
            return [tensors[i].to(torch.float64, copy=True) for tensors in kept]
        values = (_decoded(ts[i], offsets[i][:, n], signs[n]) for n, ts in enumerate(kept))
        return [each.double().view(params[i].shape) for each in values]

    def store(i, moments):
        for n, values in enumerate(moments):
            if is_coded:
                divisor = moments[1] if n == 0 and rule in (adam, lamb) else None
                _encode(values, kept[n][i], offsets[i][:, n], signs[n], int(steps[i]) + 1, divisor)
            else:
                kept[n][i].copy_(values)
        return load(i)

    for i, param in enumerate(() if found_inf else params):
        if is_coded and is_first and steps[i] == 2**24:
            steps[i] -= 65521
        value, moments = param.double() + (rests[i] if rests else 0), load(i)
        value.grad = grads[i].double() / (1 if scale is None else scale.item())
        rate = lr * (1 if lr_scale is None else lr_scale.item())
        further = [partial(store, i, moments)] * (rule is lamb)
        rule(value, moments, steps[i].item(), rate, i, *settings, *further)
        if is_first:
            store(i, moments)
            steps[i] += 1
            if unscale and scale is not None:
                grads[i].copy_(value.grad)
        if rule is not lamb or settings[-1] & 2:
            param.copy_(value)
            if rests:
                rests[i].copy_(value - param)


def _packed(rule, is_coded, params, grads, moments, *args):
    sizes = [param.numel() for param in params]
    rows = [
        [t.view(p.shape) for t, p in zip(row.split(sizes), params, strict=True)] for row in moments
    ]
    rows += [[]] * (len(RULES[rule]) + 1 - len(rows))
    if is_coded:
        rows.append(args[0].split([math.ceil(size / 256) for size in sizes]))
    steps, *options = args[is_coded:]
    _on_lists(rule, is_coded, params, grads, *rows, list(steps), *options)


FORMULAS = {
    f"{prefix}{rule.__name__}_{'8bit_' * is_coded}": partial(form, rule, is_coded)
    for rule in RULES
    for prefix, form in (("", _on_lists), ("packed_", _packed))
    for is_coded in (False, True)
}
