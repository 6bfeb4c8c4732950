"""The verdict on a step, and the diagnosis of a bad one."""
