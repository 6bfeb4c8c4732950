"""From a module to a checked `.pt2` file. Nothing here needs a Trainer."""
