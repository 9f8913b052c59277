"""Attention in float64 NumPy, one query at a time. It shares no code with the package."""

import numpy as np


def attention(
    q, k, v, has_key, lengths, q_lengths=None, *,
    scale=None, is_causal=True, sliding_window=None, num_sink_tokens=0, sink_logits=None, logits_soft_cap=None,
    alibi_slopes=None, bias=None, tree_mask=None, key_index=None,
):  # fmt: skip
    """q is [batch, q_len, q_heads, head_dim]; k and v are [batch, slots, kv_heads, channels], and may hold NaN.

    `has_key` marks the slots that have a page, and `key_index` gives each slot's index in its sequence.
    """
    q, k, v = np.asarray(q).astype(np.float64), np.asarray(k), np.asarray(v)
    batch, q_len, q_heads, head_dim = q.shape
    out, lse = np.zeros((*q.shape[:-1], v.shape[-1])), np.full(q.shape[:-1], -np.inf)
    if bias is not None:
        bias = np.broadcast_to(np.asarray(bias, np.float64), (batch, q_heads, q_len, k.shape[1]))
    for row in range(batch):
        count = q_len if q_lengths is None else int(q_lengths[row])
        past = int(lengths[row]) - count
        index = np.arange(k.shape[1]) if key_index is None else key_index[row]
        tree = np.tri(count, dtype=bool) if tree_mask is None else np.asarray(tree_mask[row])[:count, :count]
        depth = tree.sum(axis=1) - 1
        by_head = [np.ascontiguousarray(x[row].swapaxes(0, 1), np.float64) for x in (k, v)]
        for token in range(count if lengths[row] > 0 else 0):
            new = np.clip(index - past, 0, count - 1)
            position = np.where(index < past, index, past + depth[new])
            distance = past + depth[token] - position
            seen = has_key[row] & (index < lengths[row])
            if is_causal:
                seen &= (index < past) | tree[token, new]
            if sliding_window is not None:
                seen &= (position < num_sink_tokens) | (distance < sliding_window - num_sink_tokens)
            is_prefix = seen[: seen.sum()].all()  # which needs no copy
            keys, values = (x[:, : seen.sum()] if is_prefix else x[:, seen] for x in by_head)
            dots = q[row, token].reshape(len(keys), -1, head_dim) @ keys.mT
            logits = dots.reshape(q_heads, seen.sum()) * (head_dim**-0.5 if scale is None else scale)
            if logits_soft_cap is not None:
                logits = logits_soft_cap * np.tanh(logits / logits_soft_cap)
            if alibi_slopes is not None:
                logits -= np.outer(alibi_slopes, np.abs(distance[seen]))
            if bias is not None:
                logits += bias[row, :, token][:, seen]
            total = np.logaddexp.reduce(logits, axis=1, initial=-np.inf)
            if sink_logits is not None:
                total = np.logaddexp(total, np.asarray(sink_logits, np.float64))
            lse[row, token] = total
            p = np.exp(logits - np.nan_to_num(total)[:, None])
            out[row, token] = (p.reshape(dots.shape) @ values).reshape(q_heads, v.shape[-1])
    return out, lse


def relative_error(got, want):
    got = np.asarray(got).astype(np.float64)
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), 1e-30)
