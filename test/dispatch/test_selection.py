"""Indexing by tensors gives what torch's own op does, whether or not it goes by index_select."""

import pytest
import torch
from common import assert_close, assert_same_bits, each, pair, random_polar
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import torch_polar as tp
from torch_polar.dispatch import movement, selection

SIZES = (3, 4, 1, 5)


@st.composite
def index_lists(draw):
    """Whole dimensions, masks, and integers that broadcast."""
    torch.manual_seed(draw(st.integers(0, 999)))
    indices, dim = [], 0
    while dim < len(SIZES) and (not any(map(torch.is_tensor, indices)) or draw(st.booleans())):
        kind = draw(st.sampled_from(["whole", "mask", "integers", "integers"]))
        if kind == "whole":
            indices.append(slice(None))
        elif kind == "mask" and not any(map(torch.is_tensor, indices)):
            mask = torch.rand(SIZES[dim : dim + draw(st.integers(1, 2))]) < 0.6
            has_room = dim + mask.dim() < len(SIZES)
            return *indices, mask, *[torch.tensor([[0], [-1]])] * (has_room and draw(st.booleans()))
        else:
            shape = draw(st.sampled_from([(), (1,), (6,), (2, 1), (2, 6)]))
            low = draw(st.sampled_from([0, -SIZES[dim]]))
            dtype = draw(st.sampled_from([torch.int64, torch.int32]))
            index = torch.randint(low, SIZES[dim], shape, dtype=dtype)
            indices.append(index.t().contiguous().t() if draw(st.booleans()) else index)
        dim += 1
    return tuple(indices)


VIEWS = [lambda z: z, torch.conj, lambda z: z.transpose(0, 1).contiguous().transpose(0, 1)]


@given(index_lists(), st.sampled_from(VIEWS))
def test_values_strides_and_gradient(indices, view):
    z, plain = pair(*SIZES, requires_grad=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "_WORTHWHILE", 0)
        found, expected = view(z)[indices], view(plain)[indices]
    assert type(found) is tp.PolarTensor
    assert_close(found, expected, rtol=0, atol=0)
    assert found.numel() == 0 or found.stride() == expected.stride()
    grad = torch.randn_like(expected)
    assert_close(*torch.autograd.grad(found, z, grad), *torch.autograd.grad(expected, plain, grad))


ROWS, MASK = torch.arange(3000) % 50, torch.arange(3000).view(50, 60) % 7 == 0


@each("indices", {"rows": [ROWS], "columns": [None, -ROWS], "both": [ROWS, ROWS], "mask": [MASK]})
@pytest.mark.parametrize("dtype", [torch.complex32, torch.complex64, torch.complex128])
def test_the_usual_cases_are_selected(indices, dtype):
    z = random_polar(50, 60).to(dtype)
    expected = movement.rearrange(torch.ops.aten.index.Tensor, z, indices)
    assert_same_bits(selection.select(z, indices), expected)


@each(
    "indices",
    {
        "too high": (ROWS, ROWS + 11),
        "too low": (ROWS, ROWS - 61),
        "unequal": (ROWS, ROWS[1:]),
        "too many": (ROWS, ROWS, ROWS),
        "wrong mask": (MASK.view(60, 50),),
    },
)
def test_errors_are_torchs(indices):
    z, plain = pair(50, 60)
    with pytest.raises(IndexError) as expected:
        plain[indices]
    with pytest.raises(IndexError) as found:
        z[indices]
    assert str(found.value) == str(expected.value)


def test_a_traced_graph_serves_other_indices():
    def program(angle, rows):
        return tp.cis(angle)[rows].angle()

    angle = torch.rand(50, 60)
    assert_close(make_fx(program)(angle, ROWS)(angle, -ROWS), angle[-ROWS])
