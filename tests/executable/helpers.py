"""Exporting in a test, and looking into the file."""

import zipfile

from torch import nn

from lightning_kit import export_executable, load_executable


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(module, inputs, **options):
    export_executable(module, "model.pt2", inputs, **options)
    return load_executable("model.pt2")


def unpacked(path="model.pt2"):
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))
