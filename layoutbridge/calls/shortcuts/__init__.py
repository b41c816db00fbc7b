"""One framework's commonest calls, each in as few steps as it can take.

They do exactly what the general path does, and ``test_fast.py`` compares them.
"""
