"""Pipeline stages: each holds a run of the target's layers, and the last holds the drafter."""
