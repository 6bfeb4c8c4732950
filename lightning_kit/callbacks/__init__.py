"""One Callback a file. A callback decides when; the layers below decide what."""
