import lightning
import torch
from torch import nn


class Net(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Linear(128, width).requires_grad_(False), nn.Tanh(), nn.Linear(width, 1))


class Regressor(lightning.LightningModule):
    def __init__(self, net, optimizer, scheduler):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net, self.factories = net, (optimizer, scheduler)

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.net(batch), batch[:, :1])
        self.log("val/acc", 1 / (1 + loss))
        return loss

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.linspace(-1, 1, 16 * 128).view(16, 128), batch_size=4)

    def configure_optimizers(self):
        make_optimizer, make_scheduler = self.factories
        optimizer = make_optimizer(params=self.parameters())
        return {"optimizer": optimizer, "lr_scheduler": make_scheduler(optimizer=optimizer)}
