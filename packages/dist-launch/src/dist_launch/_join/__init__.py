"""Joining a job from inside a rank: the store, the device, the group and its teardown."""
