"""What data-parallel ranks need to share experts."""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


def _all_gatherv(self, tensors, dim, sizes):
    def gathered(own):
        whole = own.new_zeros(sum(sizes), *own.shape[1:])
        whole.split(sizes)[self.rank_in_group].copy_(own)
        torch.distributed.all_reduce(whole, group=self.cpu_group)
        return whole

    assert dim == 0
    return list(map(gathered, tensors))


def _reduce_scatterv(self, tensor, dim, sizes):
    total = tensor.clone()
    torch.distributed.all_reduce(total, group=self.cpu_group)
    return total.split(sizes, dim)[self.rank_in_group]


CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gatherv, _reduce_scatterv
