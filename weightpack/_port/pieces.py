"""What PyTorch lacks. Nothing imports this: a written model gets the text of those that it uses."""

import torch
import torch.nn.functional as F


def pad_same(x, span, strides, value=0.0):
    """Pads as TensorFlow's "same" does, with an odd one at the end."""
    amounts = []
    for size, reach, stride in zip(x.shape[2:], span, strides, strict=True):
        total = max(reach - (size % stride or stride), 0)
        amounts = [total // 2, total - total // 2, *amounts]
    return F.pad(x, amounts, value=value)


def crop_center(x, *sizes):
    for axis, size in enumerate(sizes, 2):
        x = x.narrow(axis, (x.size(axis) - size) // 2, size)
    return x


def depth_to_space(x, block):
    """A pixel shuffle with TensorFlow's order of channels."""
    x = x.unflatten(1, (block * block, -1)).transpose(1, 2)
    return F.pixel_shuffle(x.flatten(1, 2), block)


def space_to_depth(x, block):
    """A pixel unshuffle with TensorFlow's order of channels."""
    x = F.pixel_unshuffle(x, block).unflatten(1, (-1, block * block))
    return x.transpose(1, 2).flatten(1, 2)


def resize_from_corner(x, *sizes):
    """TensorFlow 1's bilinear resize, which measures from the first pixel."""
    for size in sizes:
        x, old = x.transpose(2, 3), x.size(2)
        places = torch.arange(size, device=x.device, dtype=x.dtype) * (old / size)
        left = places.long()
        x = x[..., left].lerp(x[..., (left + 1).clamp(max=old - 1)], places - left)
    return x


def resize_nearest_aligned(x, *sizes):
    for axis, size in enumerate(sizes, 2):
        scale = (x.size(axis) - 1) / max(size - 1, 1)
        places = torch.arange(size, device=x.device) * scale
        x = x.index_select(axis, (places.double() + 0.5).long())
    return x
