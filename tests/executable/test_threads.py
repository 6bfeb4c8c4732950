"""Exports in several threads. A fault would spoil the process, so each test has its own."""

from tests.helpers import run_python

EXPORTS = """
from concurrent.futures import ThreadPoolExecutor
import torch
from torch import nn
import lightning_kit as kit
from tests.helpers import Model, fit

def state():
    flags = torch.backends.mha.get_fastpath_enabled(), torch.backends.mkldnn.enabled
    return nn.Module.__call__, nn.Module.__getattr__, torch.compiler.is_compiling(), flags

def job(number):
    model, x, path = Model(seed=number), torch.ones(3, 128), f"{number}.pt2"
    if number % 2:
        kit.export_executable(model, path, x)
    else:
        fit(model, kit.ExecutableMetadataCallback(export_path=path))
    torch.testing.assert_close(kit.load_executable(path)(x), model.eval()(x))

before = state()
with ThreadPoolExecutor(4) as pool:
    list(pool.map(job, range(8)))
print(state() == before)
"""

SERVING = """
from concurrent.futures import ThreadPoolExecutor
import torch
from torch import nn
import lightning_kit as kit

class Net(nn.Linear):
    def forward(self, x):
        if self is not net:
            served.append(pool.submit(net, ones).result())
        return super().forward(x)

net, ones, served = Net(2, 2), torch.ones(3, 2), []
with ThreadPoolExecutor(1) as pool:
    kit.export_executable(net, "model.pt2", ones)
print({torch.equal(each, net(ones)) for each in served})
"""


def test_exports_and_loads_at_once_are_right_and_leave_torch_as_it_was():
    assert run_python("-c", EXPORTS).stdout.strip() == "True"


def test_another_thread_may_call_the_module_during_its_export():
    assert run_python("-c", SERVING).stdout.strip() == "{True}"
