"""Turns a graph and some backends into plans: where each node runs, in which actor, and in which bytes."""
