"""More than 2^31 elements, in complex32. It takes 13 GiB, so only `--full` runs it."""

import pytest
import torch

import torch_polar as tp

N = 2**31 + 24
PLACES = [0, 2**30 + 1, 2**31 - 1, 2**31, N - 1]


@pytest.mark.skipif("not config.getoption('full')", reason="needs --full")
def test_more_than_2_to_the_31_elements(device):
    one = torch.ones((), dtype=torch.float16, device=device)
    z = tp.polar(one.expand(N), 0 * one)
    marks = torch.tensor([2, 0.5j, -4, -0.25j, 2j], device=device)
    for place, mark in zip(PLACES, marks.tolist(), strict=True):
        z[place] = mark

    def at_places(x):
        return torch.tensor([x[place].item() for place in PLACES], device=device)

    assert z.prod().item() == marks.prod().item()
    rows = z.view(-1, 8).prod(1)
    assert [rows[place // 8].item() for place in PLACES] == marks.tolist()
    del rows
    magnitude = z.abs()
    assert torch.equal(at_places(magnitude), marks.abs())
    assert sum((part != 1).sum().item() for part in magnitude.split(2**26)) == len(PLACES)
    del magnitude
    assert torch.equal(at_places(z.conj().angle()).sign(), marks.conj().angle().sign())
