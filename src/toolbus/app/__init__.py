"""Reads the configuration, wires a node, and offers its operations."""
