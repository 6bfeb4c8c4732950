"""`select_weights`: finding the best weights that the files of a run or a sweep can give."""
