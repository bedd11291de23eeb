"""Functions that copy a tensor's values into non-contiguous or misaligned views."""

import torch


def _copy_into_view(tensor, buffer_shape, select_view):
    # Elements outside the view are NaN (or a huge integer), so that reading one corrupts the
    # output.
    fill_value = torch.nan if tensor.is_floating_point() else 10**9
    view = select_view(tensor.new_full(buffer_shape, fill_value)).copy_(tensor.detach())
    return view.requires_grad_(tensor.requires_grad)


def make_transposed_view(tensor):
    return _copy_into_view(
        tensor,
        tensor.shape[::-1],
        lambda buffer: buffer.permute(tuple(reversed(range(tensor.ndim)))),
    )


def make_strided_view(tensor):
    return _copy_into_view(tensor, (*tensor.shape, 2), lambda buffer: buffer[..., 0])


def make_padded_view(tensor, padding=8):
    """Return a view with `padding` unused elements on each axis, so that no axes can be merged."""
    return _copy_into_view(
        tensor,
        [size + padding for size in tensor.shape],
        lambda buffer: buffer[tuple(slice(size) for size in tensor.shape)],
    )


def make_view_padded_by_one(tensor):
    return make_padded_view(tensor, 1)


def make_misaligned_view(tensor):
    return _copy_into_view(
        tensor, (tensor.numel() + 1,), lambda buffer: buffer[1:].view(tensor.shape)
    )


def make_expanded_view(tensor):
    """Return `tensor[:1]` expanded to `tensor.shape`. Unlike the other views, it changes values."""
    view = tensor.detach()[:1].expand(tensor.shape) if tensor.ndim else tensor.detach()
    return view.requires_grad_(tensor.requires_grad)


VIEWS = [
    make_transposed_view,
    make_strided_view,
    make_padded_view,
    make_view_padded_by_one,
    make_misaligned_view,
    make_expanded_view,
]
