"""What PyTorch lacks. Nothing imports this: a written model gets the text of those that it uses."""

import torch
import torch.nn.functional as F
from torch import nn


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


def space_to_batch(x, blocks, padding):
    """Deals out the pixels to several images, so that a convolution is dilated."""
    for n, block in reversed(list(enumerate(blocks))):
        x = F.pad(x.movedim(n + 2, -1), padding[2 * n : 2 * n + 2])
        x = x.unflatten(-1, (-1, block)).movedim(-1, 0).flatten(0, 1)
        x = x.movedim(-1, n + 2)
    return x


def batch_to_space(x, blocks, crops):
    for n, block in enumerate(blocks):
        x = x.movedim(n + 2, -1).unflatten(0, (block, -1)).movedim(0, -1).flatten(-2)
        x = x[..., crops[2 * n] : x.size(-1) - crops[2 * n + 1]].movedim(-1, n + 2)
    return x


def patches_of(x, size, strides):
    """Takes channels first, and gives each patch's pixels and channels as the last axis."""
    x = x.unfold(2, size[0], strides[0]).unfold(3, size[1], strides[1])
    return x.movedim(1, -1).flatten(3)


def pad_mirrored(x, axis, before, after, skip):
    """`skip` is 1 to reflect about the edge, and 0 to repeat it."""
    start = x.narrow(axis, skip, before)
    end = x.narrow(axis, x.size(axis) - skip - after, after)
    return torch.cat([start.flip(axis), x, end.flip(axis)], axis)


def gather_each(x, indices, batch_axes):
    """Each example picks from its own rows."""
    picks = indices.reshape(indices.shape[:batch_axes].numel(), -1)
    examples = torch.arange(len(picks), device=x.device).unsqueeze(1)
    picked = x.flatten(0, batch_axes - 1)[examples, picks]
    return picked.reshape(indices.shape + x.shape[batch_axes + 1 :])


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


def length_mask(x, lengths):
    return torch.arange(x.size(1), device=x.device) < lengths.reshape(-1, 1)


def reverse_within(x, lengths):
    """Reverses each sequence up to its length, and leaves its padding in place."""
    steps, ends = torch.arange(x.size(1), device=x.device), lengths[:, None]
    rows = torch.arange(len(x), device=x.device)[:, None]
    return x[rows, torch.where(steps < ends, ends - 1 - steps, steps)]


def run_masked(rnn, x, mask, state=None):
    """Skips masked steps, wherever they are: they keep the state and give zeros."""
    order, lengths = (~mask).argsort(dim=1, stable=True)[..., None], mask.sum(1)
    x, counts = x.take_along_dim(order, 1), lengths.clamp(min=1).cpu()
    x = nn.utils.rnn.pack_padded_sequence(x, counts, True, enforce_sorted=False)
    x, last = rnn(x, state)
    x, _ = nn.utils.rnn.pad_packed_sequence(x, True, total_length=mask.size(1))
    x, ran = x.take_along_dim(order.argsort(1), 1), lengths[:, None] > 0
    if isinstance(last, tuple):
        last = tuple(map(torch.where, (ran, ran), last, state or (0.0, 0.0)))
    else:
        last = torch.where(ran, last, 0.0 if state is None else state)
    return torch.where(mask[..., None], x, 0.0), last


def repeat_over_masked(x, mask):
    """A masked step gives the output before it, as in Keras."""
    steps = torch.arange(x.size(1), device=x.device) * mask
    return x.take_along_dim(steps.cummax(1).values[..., None], 1)


def unroll(cell, x, *state, mask=None):
    """The outputs and the last state. A masked step keeps the state and gives zeros."""
    state = state or [x.new_zeros(len(x), size) for size in cell.state_sizes]
    outputs = []
    for time in range(x.size(1)):
        old, state = state, cell(x[:, time], *state)
        if mask is not None:
            state = [s.where(mask[:, time, None], old[n]) for n, s in enumerate(state)]
        outputs.append(state[0])
    x = torch.stack(outputs, 1)
    return x if mask is None else x * mask[..., None], *state


def hard_sigmoid(x):
    """Keras 2's, which is steeper than PyTorch's."""
    return (0.2 * x + 0.5).clamp(0, 1)


class CustomRNNCell(nn.RNNCell):
    """A plain recurrent cell with any activation."""

    def __init__(self, inputs, units, bias=True, act=torch.tanh):
        super().__init__(inputs, units, bias)
        self.act, self.state_sizes = act, [units]

    def forward(self, x, h):
        x = F.linear(x, self.weight_ih, self.bias_ih)
        return [self.act(x + F.linear(h, self.weight_hh, self.bias_hh))]


class CustomGRUCell(nn.GRUCell):
    """A GRU cell with any activations."""

    def __init__(self, inputs, units, bias=True, act=torch.tanh, gate=torch.sigmoid):
        super().__init__(inputs, units, bias)
        self.act, self.gate, self.state_sizes = act, gate, [units]

    def forward(self, x, h):
        x_r, x_z, x_n = F.linear(x, self.weight_ih, self.bias_ih).chunk(3, 1)
        h_r, h_z, h_n = F.linear(h, self.weight_hh, self.bias_hh).chunk(3, 1)
        new = self.act(x_n + self.gate(x_r + h_r) * h_n)
        return [new.lerp(h, self.gate(x_z + h_z))]


class ResetBeforeGRUCell(nn.GRUCell):
    """A GRU cell that resets its state before the matrix product, and not after."""

    def __init__(self, inputs, units, bias=True, act=torch.tanh, gate=torch.sigmoid):
        super().__init__(inputs, units, bias)
        self.act, self.gate, self.state_sizes = act, gate, [units]
        self.bias_hh = None

    def forward(self, x, h):
        x_r, x_z, x_n = F.linear(x, self.weight_ih, self.bias_ih).chunk(3, 1)
        w_r, w_z, w_n = self.weight_hh.chunk(3)
        reset = self.gate(x_r + F.linear(h, w_r))
        update = self.gate(x_z + F.linear(h, w_z))
        return [self.act(x_n + F.linear(reset * h, w_n)).lerp(h, update)]


class CustomLSTMCell(nn.LSTMCell):
    """An LSTM cell with any activations, which may clip its state."""

    def __init__(self, *sizes, act=torch.tanh, gate=torch.sigmoid, clip=0, bias=True):
        super().__init__(*sizes, bias)
        self.act, self.gate, self.clip = act, gate, clip
        self.state_sizes = [self.hidden_size, self.hidden_size]

    def forward(self, x, h, c):
        x = F.linear(x, self.weight_ih, self.bias_ih)
        i, f, g, o = (x + F.linear(h, self.weight_hh, self.bias_hh)).chunk(4, 1)
        c = self.gate(f) * c + self.gate(i) * self.act(g)
        c = c.clamp(-self.clip, self.clip) if self.clip else c
        return self.gate(o) * self.act(c), c


class PeepholeLSTMCell(nn.LSTMCell):
    """An LSTM cell whose gates see its state, and which may project its output."""

    def __init__(
        self,
        inputs,
        units,
        bias=True,
        act=torch.tanh,
        gate=torch.sigmoid,
        clip=0,
        proj_size=0,
    ):
        super().__init__(inputs, units, bias)
        self.act, self.gate, self.clip = act, gate, clip
        self.state_sizes, self.weight_hr = [proj_size or units, units], None
        self.input_peephole = nn.Parameter(torch.zeros(units))
        self.forget_peephole = nn.Parameter(torch.zeros(units))
        self.output_peephole = nn.Parameter(torch.zeros(units))
        if proj_size:
            self.weight_hh = nn.Parameter(torch.randn(4 * units, proj_size) / units)
            self.weight_hr = nn.Parameter(torch.randn(proj_size, units) / units)

    def forward(self, x, h, c):
        x = F.linear(x, self.weight_ih, self.bias_ih)
        i, f, g, o = (x + F.linear(h, self.weight_hh, self.bias_hh)).chunk(4, 1)
        i, f = i + self.input_peephole * c, f + self.forget_peephole * c
        c = self.gate(f) * c + self.gate(i) * self.act(g)
        c = c.clamp(-self.clip, self.clip) if self.clip else c
        h = self.gate(o + self.output_peephole * c) * self.act(c)
        return h if self.weight_hr is None else F.linear(h, self.weight_hr), c
