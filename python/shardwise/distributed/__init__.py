"""Ranks as processes: the launcher's job, the rendezvous of a model's ranks, and the relay between hosts."""
