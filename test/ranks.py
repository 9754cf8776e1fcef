"""What the two processes of test_distributed.py run. Each program takes its rank first."""

import datetime
import os
import sys
import traceback

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from common import random_polar
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import torch_polar as tp

PATIENCE = 60


def serve(rank, directory, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        f"file://{directory}/store",
        datetime.timedelta(seconds=PATIENCE / 2),
        world_size=2,
        rank=rank,
    )
    while True:
        program, *args = connection.recv()
        torch.manual_seed(rank)
        try:
            connection.send((program(rank, *args), None))
        except Exception:
            connection.send((None, traceback.format_exc()))


def exchange(rank, first, second, z):
    """Both ranks start with the same half, so neither may block."""
    works = [operation(x, 1 - rank) for operation, x in (first(z), second(z))]
    for work in works:
        work.wait()


def receiving(z):
    return dist.irecv, z[0]


def sending(z):
    return dist.isend, z[1]


def batched(rank, z):
    operations = [dist.P2POp(*half(z), 1 - rank) for half in (receiving, sending)]
    for work in dist.batch_isend_irecv(operations):
        work.wait()


def gather(rank, z):
    rows = torch.view_as_real(z)  # Gloo gathers no complex tensors.
    dist.gather(rows[3], None if rank else [rows[0], rows[1]])


def from_anyone(rank, z):
    assert dist.recv(z) == 0 if rank else dist.send(z, 1) is None


# Each takes the rank and a tensor of size (4, 3), and leaves its result there or returns it.
COLLECTIVES = {
    "all_reduce": lambda r, z: dist.all_reduce(z),
    "all_reduce_row": lambda r, z: dist.all_reduce(z[1]),
    "all_reduce_async": lambda r, z: dist.all_reduce(z, async_op=True).wait(),
    "all_reduce_future": lambda r, z: dist.all_reduce(z, async_op=True).get_future().wait(),
    "all_reduce_parts": lambda r, z: dist.all_reduce(torch.view_as_real(z), dist.ReduceOp.MAX),
    "all_reduce_coalesced": lambda r, z: dist.all_reduce_coalesced([z[0], z[2]]),
    "broadcast": lambda r, z: dist.broadcast(z, 1),
    "reduce": lambda r, z: (dist.reduce(z, 0), r and z.zero_()),
    "all_gather": lambda r, z: dist.all_gather([z[0], z[2]], z[3]),
    "all_gather_into": lambda r, z: dist.all_gather_into_tensor(z, z[:2].clone()),
    "all_gather_in_place": lambda r, z: dist.all_gather_into_tensor(z, z.chunk(2)[r]),
    "gather": gather,
    "scatter": lambda r, z: dist.scatter(z[3], None if r else [z[0], z[1]]),
    "reduce_scatter": lambda r, z: dist.reduce_scatter_tensor(z[:2], z.clone()),
    "all_to_all": lambda r, z: dist.all_to_all_single(z[:2], z[2:]),
    "send_recv": lambda r, z: dist.recv(z, 0) if r else dist.send(z, 1),
    "recv_from_anyone": from_anyone,
    "send_first": lambda r, z: exchange(r, sending, receiving, z),
    "receive_first": lambda r, z: exchange(r, receiving, sending, z),
    "batched": batched,
    "functional": lambda r, z: z.copy_(functional.all_reduce(z, "sum", dist.group.WORLD)),
    "functional_in_place": lambda r, z: functional.wait_tensor(
        torch.ops._c10d_functional.all_reduce_(z, "sum", dist.group.WORLD.group_name)
    ),
}


def collective(rank, name, kinds, dtype):
    z = kinds[rank](random_polar(4, 3).to(dtype))
    COLLECTIVES[name](rank, z)
    return z


def rebroadcast(rank):
    z = random_polar(2000)
    start = z.clone()
    for _ in range(200):
        dist.broadcast(z, 0)
    return start, z


def objects(rank):
    gathered = [None, None]
    dist.all_gather_object(gathered, random_polar(3))
    return gathered[0]


class Model(nn.Module):
    def __init__(self, kind, bias_kind=None):
        super().__init__()
        self.weight = nn.Parameter(kind(random_polar(4, 4)))
        self.bias = nn.Parameter((bias_kind or kind)(random_polar(4)))
        self.angle = nn.Parameter(torch.randn(4))
        self.register_buffer("mask", kind(random_polar(4)))

    def forward(self, x):
        return ((x * self.mask * tp.cis(self.angle)) @ self.weight + self.bias).abs().mean()


def train(model, optimizer):
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(5, 4)).backward()
        optimizer.step()


def data_parallel(rank, kind, bias_kind, options, sharded_state):
    model = Model(kind, bias_kind)  # Each rank starts from other values.
    parallel = DistributedDataParallel(model, **options)
    if sharded_state:
        parameters = [model.weight, model.bias]
        train(parallel, ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=0.05))
    else:
        train(parallel, torch.optim.Adam(model.parameters(), 0.05))
    return model.state_dict()


def mixed_from_one_seed(rank):
    torch.manual_seed(0)
    model = Model(tp.to_polar, tp.cart)
    torch.manual_seed(rank)
    train(DistributedDataParallel(model), torch.optim.Adam(model.parameters(), 0.05))
    return model.weight.detach()


def sharded(rank, kind):
    torch.manual_seed(0)
    model = Model(kind)
    model.angle.requires_grad_(False)  # All that it trains must have one dtype.
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    torch.manual_seed(rank)
    train(model, torch.optim.Adam(model.parameters(), 0.05))
    return {name: p.full_tensor().detach() for name, p in model.named_parameters()}


def checkpoint(rank, source_kind, target_kind, directory):
    torch.manual_seed(0)
    source, target = Model(source_kind), Model(target_kind)
    state = source.state_dict() | {"row": source.weight.detach()[1].conj()}
    dcp.save(state, checkpoint_id=directory)
    loaded = target.state_dict() | {"row": target_kind(random_polar(4))}
    dcp.load(loaded, checkpoint_id=directory)
    state["row"] = state["row"].resolve_conj()  # A plain one would lose its bit in the pipe.
    return state, target.state_dict() | {"row": loaded["row"]}


def save_in_background(rank, directory):
    torch.manual_seed(0)
    z, loaded = random_polar(3), random_polar(3)
    with pytest.raises(RuntimeError, match=r"torch_polar\.cart"):
        dcp.async_save({"z": z}, checkpoint_id=directory)
    dcp.async_save({"z": tp.cart(z)}, checkpoint_id=directory).result()
    dcp.load({"z": loaded}, checkpoint_id=directory)
    return loaded, z


def descend(rank, parameters):
    parameters[rank].real.sum().backward()
    torch.optim.SGD([parameters[rank]], 0.5).step()
