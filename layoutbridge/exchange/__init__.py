"""Tensors in and out: DLPack, and one small adapter per framework for what DLPack drops."""
