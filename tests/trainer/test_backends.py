"""What a backend does to devices, in one process. tests/distributed/ has the values on several."""

import pytest
import torch
from torch import distributed

from lightning_kit.trainer.backends.dtensor import DTensorBackend

pytestmark = pytest.mark.skipif(not distributed.is_available(), reason="needs torch.distributed")


@pytest.fixture
def mesh():
    """The meta device stands in for a GPU."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        yield DeviceMesh.from_group(distributed.group.WORLD, "meta")
    finally:
        distributed.destroy_process_group()


def test_a_part_that_is_kept_on_the_cpu_is_not_moved_to_the_weights_device(mesh):
    from torch.distributed.tensor import DTensor, Shard

    weight = DTensor.from_local(torch.empty(3, 4, device="meta", dtype=torch.bfloat16), mesh, [Shard(0)])
    average = torch.ones(3, 4)
    backend = DTensorBackend()
    sharded = backend.as_dtensor(average, weight)
    assert sharded.is_cpu
    assert backend.local(sharded).data_ptr() == average.data_ptr()
    assert (sharded.shape, sharded.dtype) == ((6, 4), torch.float32)
    assert backend.layout(sharded) == backend.layout(weight)
