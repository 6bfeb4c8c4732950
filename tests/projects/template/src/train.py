"""A user's project, laid out as lightning-hydra-template's is. It builds its Trainer by itself."""

import hydra
from hydra.utils import instantiate


@hydra.main(config_path="../configs", config_name="train", version_base="1.3")
def main(config):
    callbacks = [instantiate(each) for each in config.callbacks.values()]
    instantiate(config.trainer, callbacks=callbacks).fit(
        instantiate(config.model), ckpt_path=config.ckpt_path
    )


if __name__ == "__main__":
    main()
