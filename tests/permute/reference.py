"""The permutations in plain PyTorch, in the dtype of their rows."""

import torch
import torch.nn.functional as F


def rows_at(table, places):
    """Zeros for a place that is no row."""
    padded = torch.cat([table, table.new_zeros(1, *table.shape[1:])])
    return padded[places.long().where((places >= 0) & (places < len(table)), len(table))]


def sort_routes(experts, weights, count):
    """The offsets, the rows' tokens, the routes' places and the rows' weights."""
    bins = experts.flatten().long()
    bins, routes = bins.where((bins >= 0) & (bins < count), count).sort(stable=True)
    offsets = F.pad(bins.bincount(minlength=count)[:count].cumsum(0), (1, 0))
    routed, rows = bins < count, torch.arange(len(bins), device=bins.device)
    places = torch.empty_like(rows).index_put((routes,), rows.where(routed, -1)).view(experts.shape)
    tokens = (routes // max(experts.shape[1], 1)).where(routed, -1)
    return offsets.int(), tokens.int(), places.int(), weights.flatten()[routes].where(routed, 0)


def combine(rows, places, weights=None):
    terms = rows_at(rows, places)
    return (terms if weights is None else terms * weights[..., None].to(rows.dtype)).sum(1)


def row_dots(x, rows, places):
    return (x[:, None] * rows_at(rows, places)).sum(-1)


def group_sums(x, offsets, tokens=None, weights=None):
    terms = x if tokens is None else rows_at(x, tokens)
    terms = terms if weights is None else terms * weights[:, None].to(x.dtype)
    return torch.stack([group.sum(0) for group in terms.tensor_split(offsets[1:].tolist())[:-1]])
